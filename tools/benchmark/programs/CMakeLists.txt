# The benchmark's own programs: NAME.cpp becomes build/bin/bench-NAME. Only bench-embedded
# knows of softhca.

add_custom_target(benchmark_programs)
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
foreach(source ${sources})
  get_filename_component(name ${source} NAME_WE)
  add_executable(bench-${name} ${source})
  target_compile_options(bench-${name} PRIVATE -O2)
  target_link_libraries(bench-${name} PRIVATE ibverbs)
  add_dependencies(benchmark_programs bench-${name})
endforeach()
target_link_libraries(bench-embedded PRIVATE softhca::softhca)
target_link_libraries(bench-direct PRIVATE mlx5)
