# Each NAME.cpp here is the libFuzzer target fuzz_NAME. Its line "// Sources: PATTERN..." names the
# files under src/ that it needs, and nothing else is compiled. tools/fuzz builds and runs them.
# "// Sources: the daemon" stands for all of the daemon's libraries.

set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
add_compile_options(-fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all -Wno-error)
add_link_options(-fsanitize=fuzzer,address,undefined)
include_directories(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/tests)
link_libraries(tl::expected fmt::fmt-header-only ${LIBDEFLATE})

add_subdirectory(${PROJECT_SOURCE_DIR}/src src EXCLUDE_FROM_ALL)

file(GLOB targets CONFIGURE_DEPENDS *.cpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${targets})
foreach(target IN LISTS targets)
  cmake_path(GET target STEM name)
  add_executable(fuzz_${name} ${target})
  file(STRINGS ${target} lines REGEX "^// Sources: ")
  if(lines MATCHES "the daemon$")
    target_link_libraries(fuzz_${name} PRIVATE softhca_daemon)
    continue()
  endif()
  string(REGEX MATCHALL "[^ ;]+\\.cpp" patterns "${lines}")
  foreach(pattern IN LISTS patterns)
    file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/${pattern})
    if(NOT sources)
      continue()
    endif()
    # One library for each pattern, so that the targets share it.
    string(MAKE_C_IDENTIFIER src/${pattern} part)
    if(NOT TARGET ${part})
      add_library(${part} OBJECT ${sources})
      softhca_compile_by_folder(${part})
    endif()
    target_link_libraries(fuzz_${name} PRIVATE ${part})
  endforeach()
endforeach()
