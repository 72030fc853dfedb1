# softhca_add_test(NAME name COMMAND program [argument...] [OPTIONS option...]
#                  [WORKING_DIRECTORY directory])
#
# As add_test, but the command runs in a fabric of its own. OPTIONS are those of `softhca run`.
function(softhca_add_test)
  cmake_parse_arguments(PARSE_ARGV 0 test "" "NAME;WORKING_DIRECTORY" "COMMAND;OPTIONS")
  if(NOT DEFINED test_NAME OR NOT DEFINED test_COMMAND OR DEFINED test_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "usage: softhca_add_test(NAME name COMMAND program [argument...] "
                        "[OPTIONS option...] [WORKING_DIRECTORY directory])")
  endif()
  if(NOT DEFINED test_WORKING_DIRECTORY)
    set(test_WORKING_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  endif()

  # Not by list(), which would split the arguments that hold a semicolon.
  string(REGEX MATCH "^[^;]*" program "${test_COMMAND}")
  if(TARGET "${program}")
    string(LENGTH "${program}" length)
    string(SUBSTRING "${test_COMMAND}" ${length} -1 arguments)
    set(test_COMMAND "$<TARGET_FILE:${program}>${arguments}")
    if(TARGET softhca_cli)
      add_dependencies(${program} softhca_cli)
    endif()
  endif()
  add_test(NAME "${test_NAME}" COMMAND softhca::cli run --private ${test_OPTIONS} -- ${test_COMMAND}
           WORKING_DIRECTORY "${test_WORKING_DIRECTORY}")
endfunction()
