# find_package(softhca) gives softhca_add_test, the program softhca::cli, and the embedded API
# softhca::softhca. Only the last needs tl-expected and libdeflate.

find_package(tl-expected QUIET)
include(${CMAKE_CURRENT_LIST_DIR}/softhca-targets.cmake)
include(${CMAKE_CURRENT_LIST_DIR}/softhca-add-test.cmake)
