cmake_minimum_required(VERSION 3.22)
project(softhca VERSION 0.1.0 LANGUAGES C CXX)

option(BUILD_TESTING "Build the tests and examples" ${PROJECT_IS_TOP_LEVEL})
option(SOFTHCA_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(SOFTHCA_FUZZ "Build nothing but the libFuzzer targets, which takes clang" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()

find_package(fmt REQUIRED)
find_package(tl-expected REQUIRED)
# For its CRC-32. Static, because the preload library needs only libc.
find_library(LIBDEFLATE libdeflate.a REQUIRED)

include(cmake/conventions.cmake)
if(SOFTHCA_FUZZ)
  add_subdirectory(tests/fuzz)
  return()
endif()
add_subdirectory(src)

if(BUILD_TESTING AND EXISTS ${PROJECT_SOURCE_DIR}/tests/CMakeLists.txt)
  enable_testing()
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(tools/benchmark/programs)
endif()
