# One GoogleTest executable per folder of C++ tests. tools/test runs them, and the tests in stock/.

find_package(GTest REQUIRED)

# softhca_tests(NAME FOLDER [LIBRARY...]): the executable NAME, of all of FOLDER, if that has sources.
function(softhca_tests name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  add_executable(${name} ${sources})
  target_include_directories(${name} PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE GTest::gmock GTest::gtest_main ${ARGN})
  # Test bodies take far longer to optimise than to run.
  target_compile_options(${name} PRIVATE -O0)
  # So each test file has a namespace of its own.
  softhca_compile_by_folder(${name})
endfunction()

softhca_tests(unit_tests unit softhca_daemon)
set_source_files_properties(unit/packet_test.cpp PROPERTIES COMPILE_DEFINITIONS
                            CAPTURES="${CMAKE_CURRENT_SOURCE_DIR}/captures")
softhca_tests(simulation_tests simulation softhca_subnet softhca_cm softhca_reasons)
# These know nothing of softhca's code: they are ordinary RDMA programs.
softhca_tests(program_tests programs ibumad ibverbs mlx4 mlx5 rdmacm uring)

add_test(NAME unit_tests COMMAND unit_tests)
# In halves, since they take minutes under the sanitizers.
foreach(half 0 1)
  add_test(NAME simulation_tests.${half} COMMAND simulation_tests)
  set_tests_properties(simulation_tests.${half} PROPERTIES
                       ENVIRONMENT "GTEST_TOTAL_SHARDS=2;GTEST_SHARD_INDEX=${half}")
endforeach()

# softhca_run_program_tests(NAME [OPTION...]): one run, with these options of `softhca run`,
# and without the tests in `left_out`. Those of port counters get a fabric of their own, in which
# no management datagram of an earlier test is still being repeated.
function(softhca_run_program_tests name)
  add_test(NAME program_tests.${name}
           COMMAND softhca_cli run --private ${ARGN} -- $<TARGET_FILE:program_tests>
                   --gtest_filter=-*Counters*:${left_out})
  add_test(NAME program_tests.${name}.counters
           COMMAND softhca_cli run --private ${ARGN} -- $<TARGET_FILE:program_tests>
                   --gtest_filter=*Counters*)
endfunction()

if(TARGET program_tests AND TARGET softhca_cli)
  add_dependencies(program_tests softhca_cli)
  softhca_run_program_tests(memory_auto --adapter mlx4 --memory auto)
  # The slowest depend on neither the model nor the release of rdma-core.
  set(left_out ManyConnections.*:Hang.*)
  softhca_run_program_tests(memory_copy --adapter mlx4 --memory copy)
  set(left_out ${left_out}:LargeMessage.*:ARandomProgram.*:AStoppedProcess.*:AnAtomic.*)
  # The tests use the first adapter. The second is there to be talked to.
  softhca_run_program_tests(mthca --adapter mthca --adapter mlx4,ports=ib)
  softhca_run_program_tests(qedr --adapter qedr --adapter mlx4,ports=eth)
  softhca_run_program_tests(rxe --adapter rxe)
  softhca_run_program_tests(mlx5 --adapter mlx5 --adapter mlx5,ports=eth)
  # tools/test installs it.
  set(rdma_core_65 ${PROJECT_BINARY_DIR}/rdma-core-65/lib)
  if(EXISTS ${rdma_core_65}/libibverbs.so.1)
    softhca_run_program_tests(rxe_rdma_core_65 --adapter rxe)
    # The daemon reads the libraries' own counts of acknowledged events.
    string(REPLACE :Hang.* "" left_out ${left_out})
    softhca_run_program_tests(rdma_core_65 --adapter mlx4)
    set_tests_properties(program_tests.rdma_core_65 program_tests.rxe_rdma_core_65
                         program_tests.rdma_core_65.counters
                         program_tests.rxe_rdma_core_65.counters PROPERTIES
                         ENVIRONMENT LD_LIBRARY_PATH=${rdma_core_65})
  endif()
endif()
