# A user's project, which gets softhca from SOFTHCA_URL if that is set, and else from an installation.
cmake_minimum_required(VERSION 3.22)
project(consumer CXX)
include(CTest)

if(SOFTHCA_URL)
  include(FetchContent)
  FetchContent_Declare(softhca GIT_REPOSITORY ${SOFTHCA_URL} GIT_TAG ${SOFTHCA_TAG})
  FetchContent_MakeAvailable(softhca)
else()
  find_package(softhca 0.1 REQUIRED)
endif()

add_executable(embedded ${HELLO_SOURCE})
target_link_libraries(embedded PRIVATE softhca::softhca)
add_test(NAME embedded COMMAND embedded)
set_tests_properties(embedded PROPERTIES PASS_REGULAR_EXPRESSION "received hello, and read back hello")

add_executable(list_devices list_devices.cpp)
target_link_libraries(list_devices PRIVATE ibverbs)
softhca_add_test(NAME of_a_target COMMAND list_devices "a;b c" OPTIONS --adapter qedr)
set_tests_properties(of_a_target PROPERTIES PASS_REGULAR_EXPRESSION "^a.b c: qedr0\n")

softhca_add_test(NAME of_a_program COMMAND ibv_devinfo -d mlx4_0)
softhca_add_test(NAME that_fails COMMAND ibv_devinfo -d qedr0)
set_tests_properties(that_fails PROPERTIES WILL_FAIL ON)
