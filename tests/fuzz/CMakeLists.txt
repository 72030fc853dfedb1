# Each NAME.cpp here is the libFuzzer target fuzz_NAME. Its line "// Sources: PATTERN..." names the
# files under src/ that it needs, and nothing else is compiled. tools/fuzz builds and runs them.

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -Wno-error)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
link_libraries(tl::expected fmt::fmt-header-only ${LIBDEFLATE})

file(GLOB targets CONFIGURE_DEPENDS *.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${targets})
foreach(target IN LISTS targets)
  cmake_path(GET target STEM name)
  add_executable(fuzz_${name} ${target})
  file(STRINGS ${target} lines REGEX "^// Sources: ")
  string(REGEX MATCHALL "[^ ;]+\\.cpp" patterns "${lines}")
  list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/src/)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  foreach(source IN LISTS sources)
    # One library for each file, so that the targets share it.
    file(RELATIVE_PATH part ${PROJECT_SOURCE_DIR} ${source})
    string(MAKE_C_IDENTIFIER ${part} part)
    if(NOT TARGET ${part})
      add_library(${part} OBJECT ${source})
    endif()
    target_link_libraries(fuzz_${name} PRIVATE ${part})
  endforeach()
endforeach()
