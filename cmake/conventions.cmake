# How every target of the project is compiled.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# As installed. The expression keeps multi-configuration generators from adding a folder.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY $<1:${PROJECT_BINARY_DIR}/bin>)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY $<1:${PROJECT_BINARY_DIR}/lib/softhca>)

# Designated initialisers leave most fields to their defaults on purpose.
add_compile_options(-Wall -Wextra -Wshadow -Wconversion -Wno-sign-conversion
                    -Wno-missing-field-initializers)
# A warning of a newer compiler must not stop a user's build.
if(softhca_developing)
  add_compile_options(-Werror)
endif()
# GCC sees the unused half of a tl::expected as uninitialised.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
# A folder's sources are included into one file, and GCC then takes them for headers.
add_compile_options($<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
add_compile_options(-ffunction-sections -fdata-sections)
add_link_options(-Wl,--gc-sections)

# A parent's debug build and its sanitizers are for its own code, not for a preloaded library.
if(NOT PROJECT_IS_TOP_LEVEL)
  add_compile_options(-O2 -fno-sanitize=all)
  add_link_options(-fno-sanitize=all)
endif()

if(SOFTHCA_SANITIZE)
  add_compile_options(-fsanitize=address,undefined -fno-sanitize-recover=all -O0 -g1)
  add_link_options(-fsanitize=address,undefined)
endif()

# softhca_compile_by_folder(TARGET): each folder's sources become one translation unit. Most of a
# file's compile time goes to its headers, so this is about three times quicker. The price is that
# the names private to a file must differ within its folder.
function(softhca_compile_by_folder target)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

# softhca_folder(NAME FOLDER [DEPENDENCY...]): the static library softhca_NAME, of all of FOLDER.
function(softhca_folder name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    add_library(softhca_${name} INTERFACE)
    target_link_libraries(softhca_${name} INTERFACE ${ARGN})
    return()
  endif()
  add_library(softhca_${name} STATIC ${sources})
  target_link_libraries(softhca_${name} PUBLIC ${ARGN})
  softhca_compile_by_folder(softhca_${name})
endfunction()
