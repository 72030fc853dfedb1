# What `cmake --install` and CPack put where. The program finds its libraries at ../lib/softhca, so
# these folders are the same on every distribution, and the tree can be moved.

include(CMakePackageConfigHelpers)

# softhca_folders_of(TARGET RESULT): appends the project's static libraries that TARGET links.
function(softhca_folders_of target result)
  get_target_property(links ${target} INTERFACE_LINK_LIBRARIES)
  string(REGEX MATCHALL "softhca_[a-z_]+" names "${links}")
  foreach(name IN LISTS names)
    if(TARGET ${name} AND NOT name IN_LIST ${result})
      list(APPEND ${result} ${name})
      softhca_folders_of(${name} ${result})
    endif()
  endforeach()
  set(${result} ${${result}} PARENT_SCOPE)
endfunction()

# The embedded API as one archive, without the bytecode that only this very compiler could read.
softhca_folders_of(softhca_api embedded_folders)
list(TRANSFORM embedded_folders REPLACE ".+" "$<TARGET_OBJECTS:\\0>" OUTPUT_VARIABLE embedded_objects)
add_library(softhca_archive STATIC ${embedded_objects})
set_target_properties(softhca_archive PROPERTIES OUTPUT_NAME softhca EXPORT_NAME softhca
                      LINKER_LANGUAGE CXX)
target_compile_features(softhca_archive INTERFACE cxx_std_20)
target_link_libraries(softhca_archive INTERFACE tl::expected $<LINK_ONLY:deflate>)
add_custom_command(TARGET softhca_archive POST_BUILD VERBATIM
                   COMMAND ${CMAKE_OBJCOPY} -R .gnu.lto_* -R .gnu.debuglto_*
                           $<TARGET_FILE:softhca_archive>)

set_target_properties(softhca_cli PROPERTIES EXPORT_NAME cli)
install(TARGETS softhca_cli softhca_archive EXPORT softhca RUNTIME DESTINATION bin
        ARCHIVE DESTINATION lib INCLUDES DESTINATION include)
get_directory_property(targets DIRECTORY src BUILDSYSTEM_TARGETS)
foreach(target IN LISTS targets)
  get_target_property(type ${target} TYPE)
  if(type MATCHES "^(MODULE|SHARED)_LIBRARY$")
    install(TARGETS ${target} LIBRARY DESTINATION lib/softhca)
  endif()
endforeach()
install(DIRECTORY include/softhca DESTINATION include)

install(EXPORT softhca NAMESPACE softhca:: FILE softhca-targets.cmake DESTINATION lib/cmake/softhca)
write_basic_package_version_file(${PROJECT_BINARY_DIR}/softhca-config-version.cmake
                                 COMPATIBILITY SameMinorVersion)
install(FILES cmake/softhca-config.cmake cmake/softhca-add-test.cmake
              ${PROJECT_BINARY_DIR}/softhca-config-version.cmake DESTINATION lib/cmake/softhca)

install(FILES packaging/softhca.1 DESTINATION share/man/man1)
install(FILES packaging/completion.bash DESTINATION share/bash-completion/completions RENAME softhca)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/softhca)
install(DIRECTORY docs examples DESTINATION share/doc/softhca PATTERN CMakeLists.txt EXCLUDE)
# The notices of the libraries that are compiled in, where the system has them in Debian's place.
foreach(package libcli11-dev libdeflate-dev libexpected-dev libfmt-dev libtomlplusplus-dev
                nlohmann-json3-dev)
  install(FILES /usr/share/doc/${package}/copyright DESTINATION share/doc/softhca/notices
          RENAME ${package} OPTIONAL)
endforeach()

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR DEB TGZ)
  set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "RDMA adapter made of software")
  set(CPACK_PACKAGE_DESCRIPTION
      "Gives an unmodified RDMA program an InfiniBand or RoCE adapter, with no\nhardware, no kernel module and no root.")
  set(CPACK_PACKAGE_CONTACT "The softhca maintainers")
  set(CPACK_PACKAGE_FILE_NAME softhca-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_STRIP_FILES ON)
  set(CPACK_VERBATIM_VARIABLES ON)
  set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
  set(CPACK_DEBIAN_PACKAGE_SECTION net)
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
  set(CPACK_DEBIAN_PACKAGE_DEPENDS "ibverbs-providers, libibverbs1")
  set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "ibverbs-utils, libdw1, libibumad3, librdmacm1")
  set(CPACK_DEBIAN_PACKAGE_SUGGESTS "infiniband-diags, libdeflate-dev, libexpected-dev, perftest")
  include(CPack)
endif()

# So that what tools/build leaves can be installed.
add_dependencies(softhca_cli softhca_archive)
