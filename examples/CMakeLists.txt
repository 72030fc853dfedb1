# Programs on the embedded API. Each is also a test, of what it prints.

function(softhca_example name output)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE softhca::softhca)
  add_test(NAME simulation_tests.example_${name} COMMAND example_${name})
  set_tests_properties(simulation_tests.example_${name} PROPERTIES PASS_REGULAR_EXPRESSION ${output})
  add_dependencies(simulation_tests example_${name})
endfunction()

softhca_example(hello "request 3 moved 6 bytes\nreceived hello, and read back hello\n$")
softhca_example(retry_storm "^1000 sends failed after 8000 timeouts in 34.3597 s\nno answer [^\n]*\n$")
