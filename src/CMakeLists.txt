# One library per folder. Each depends only on those above it.

find_package(nlohmann_json REQUIRED)

softhca_folder(base base tl::expected fmt::fmt-header-only)
target_include_directories(softhca_base PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(softhca_base PUBLIC cxx_std_20)

# The one part of diagnose/ that the embedded API and the parsers need too.
softhca_folder(reasons diagnose/reasons softhca_base)
# Apart, or fmt would bring constructors into the preload library.
set_source_files_properties(diagnose/reasons/names.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
softhca_folder(wire wire softhca_base ${LIBDEFLATE})
softhca_folder(memory memory softhca_base)
softhca_folder(transport transport softhca_memory softhca_wire)
softhca_folder(adapter adapter softhca_transport)
softhca_folder(model model softhca_adapter)
softhca_folder(fabric fabric softhca_adapter)
softhca_folder(queues queues softhca_fabric softhca_model)
softhca_folder(link link softhca_queues)
softhca_folder(engine engine softhca_link)
softhca_folder(embedded embedded softhca_engine)
softhca_folder(mad mad softhca_embedded)
softhca_folder(subnet subnet softhca_mad)
softhca_folder(cm cm softhca_mad)
softhca_folder(config config softhca_engine softhca_reasons)
# As headers alone, so that the installed program needs no library for it.
find_path(TOMLPLUSPLUS_INCLUDE_DIR toml++/toml.h REQUIRED)
target_include_directories(softhca_config SYSTEM PRIVATE ${TOMLPLUSPLUS_INCLUDE_DIR})
set_source_files_properties(config/file.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

# The embedded API. Its users see include/ and nothing of src/.
add_library(softhca_api INTERFACE)
target_include_directories(softhca_api INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_features(softhca_api INTERFACE cxx_std_20)
target_link_libraries(softhca_api INTERFACE tl::expected $<LINK_ONLY:softhca_embedded>
                      $<LINK_ONLY:softhca_reasons>)
add_library(softhca::softhca ALIAS softhca_api)

softhca_folder(control abi/control softhca_base)
file(GLOB_RECURSE all_sources CONFIGURE_DEPENDS *.?pp ${PROJECT_SOURCE_DIR}/include/*.hpp)
add_custom_command(OUTPUT own_version.cpp DEPENDS ${all_sources} VERBATIM
                   COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DVERSION=${PROJECT_VERSION}
                           -DOUTPUT=own_version.cpp -P ${PROJECT_SOURCE_DIR}/cmake/version.cmake)
target_sources(softhca_control PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/own_version.cpp)
# Apart, or its std::filesystem would bring constructors into the preload library.
set_source_files_properties(abi/control/fabric_directory.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
softhca_folder(sysfs abi/sysfs softhca_base)
softhca_folder(uverbs abi/uverbs softhca_control softhca_engine)
softhca_folder(umad abi/umad softhca_control softhca_subnet)
softhca_folder(ucma abi/ucma softhca_control softhca_cm)
softhca_folder(netlink abi/netlink softhca_base)
softhca_folder(diagnose diagnose softhca_uverbs softhca_ucma softhca_config nlohmann_json::nlohmann_json
               ${CMAKE_DL_LIBS})
# Only its headers: the daemon loads it for its first backtrace.
find_path(LIBDW_INCLUDE_DIR elfutils/libdwfl.h REQUIRED)
target_include_directories(softhca_diagnose SYSTEM PRIVATE ${LIBDW_INCLUDE_DIR})
get_target_property(diagnose_sources softhca_diagnose SOURCES)
list(FILTER diagnose_sources EXCLUDE REGEX /diagnose/reasons/)
set_target_properties(softhca_diagnose PROPERTIES SOURCES "${diagnose_sources}")
softhca_folder(host host softhca_cm softhca_config)
softhca_folder(daemon daemon softhca_diagnose softhca_host softhca_netlink softhca_umad softhca_sysfs)

# The preload library lives in other people's processes: it brings its own C++ runtime, shows
# nothing but its hooks, and calls those directly, whoever else defines them.
file(GLOB_RECURSE preload_sources CONFIGURE_DEPENDS preload/*.cpp)
set(preload_exports ${CMAKE_CURRENT_SOURCE_DIR}/preload/exports.map)
add_library(softhca_preload MODULE ${preload_sources})
target_link_libraries(softhca_preload PRIVATE softhca_uverbs softhca_reasons)
softhca_compile_by_folder(softhca_preload)
# Each of these has its own view of libc's declarations, and must not call its own hooks by mistake.
file(GLOB hook_sources preload/*_hooks.cpp preload/no_exceptions.cpp preload/heap.cpp)
set_source_files_properties(${hook_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# libc's headers would rename or inline the functions that the hooks define, and promise the
# compiler that no path is null.
target_compile_options(softhca_preload PRIVATE -U_FORTIFY_SOURCE -U_FILE_OFFSET_BITS -U_TIME_BITS
                       -fno-delete-null-pointer-checks)
target_link_options(softhca_preload PRIVATE -static-libstdc++ -static-libgcc
                    LINKER:--version-script=${preload_exports},--exclude-libs,ALL
                    # See preload/own_calls_hooks.cpp.
                    LINKER:--wrap=syscall,--wrap=memmove,--wrap=memcpy,--wrap=memset
                    LINKER:-Bsymbolic,--as-needed,-z,defs,-z,now
                    # Two mappings instead of four, in every process.
                    LINKER:-z,noseparate-code
                    # See base/placement.hpp. `_fini` is empty, and lies on a page of its own.
                    LINKER:--sort-section=name,-fini=none)
set_target_properties(softhca_preload PROPERTIES OUTPUT_NAME softhca-preload
                      LINK_DEPENDS ${preload_exports})

# Only strict programs get this second library, with its hooks on the allocator.
set(heapwatch_exports ${CMAKE_CURRENT_SOURCE_DIR}/heapwatch/exports.map)
add_library(softhca_heapwatch MODULE heapwatch/hooks.cpp)
target_include_directories(softhca_heapwatch PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_options(softhca_heapwatch PRIVATE -U_FORTIFY_SOURCE -fno-builtin -fno-exceptions)
target_link_options(softhca_heapwatch PRIVATE LINKER:--version-script=${heapwatch_exports}
                    LINKER:--as-needed,-z,defs,-z,now)
set_target_properties(softhca_heapwatch PROPERTIES OUTPUT_NAME softhca-strict
                      LINK_DEPENDS ${heapwatch_exports})

# A doorbell's journey crosses several folders, and is several times faster as one function. Only the
# preload library pays for that at link time; everything else links the ordinary object code.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT SOFTHCA_SANITIZE)
  foreach(name wire memory transport model queues link engine)
    # Wide loads of fields that were just stored one by one stall until those stores are done.
    target_compile_options(softhca_${name} PRIVATE -flto -ffat-lto-objects -fno-tree-slp-vectorize)
    # `rep movs` takes as long to start as a small struct takes to copy.
    if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
      target_compile_options(softhca_${name} PRIVATE -mstringop-strategy=libcall)
    endif()
  endforeach()
  target_link_options(softhca_preload PRIVATE -flto -flto-partition=one -O2)
  foreach(name wire memory)
    target_link_options(softhca_${name} INTERFACE
                        $<$<NOT:$<STREQUAL:$<TARGET_PROPERTY:NAME>,softhca_preload>>:-fno-lto>)
  endforeach()
endif()

find_package(CLI11 REQUIRED)
file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
add_executable(softhca_cli ${cli_sources})
target_link_libraries(softhca_cli PRIVATE softhca_daemon CLI11::CLI11 nlohmann_json::nlohmann_json)
set_source_files_properties(cli/main.cpp PROPERTIES COMPILE_DEFINITIONS
                            SOFTHCA_VERSION="${PROJECT_VERSION}")
set_target_properties(softhca_cli PROPERTIES OUTPUT_NAME softhca)
softhca_compile_by_folder(softhca_cli)
# Parsers and words: slow to optimise, and never what anybody waits for.
if(NOT SOFTHCA_SANITIZE)
  foreach(name cli config reasons)
    target_compile_options(softhca_${name} PRIVATE $<$<CONFIG:Release>:-O1>)
  endforeach()
endif()
add_dependencies(softhca_cli softhca_preload softhca_heapwatch)
add_executable(softhca::cli ALIAS softhca_cli)
add_custom_target(softhca DEPENDS softhca_cli)
