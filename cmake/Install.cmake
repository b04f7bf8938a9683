include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/bevel)
if(SKBUILD)
  install(TARGETS bevel EXPORT bevel-targets LIBRARY NAMELINK_SKIP)
else()
  install(TARGETS bevel bevel_static EXPORT bevel-targets)
endif()
install(TARGETS bevel_cli)
install(DIRECTORY include/bevel TYPE INCLUDE)
install(EXPORT bevel-targets NAMESPACE bevel:: DESTINATION ${package_dir})

file(CONFIGURE OUTPUT bevel-config.cmake CONTENT [[
include(CMakeFindDependencyMacro)
find_dependency(Threads)
include(${CMAKE_CURRENT_LIST_DIR}/bevel-targets.cmake)
]] @ONLY)
write_basic_package_version_file(bevel-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/bevel-config.cmake ${PROJECT_BINARY_DIR}/bevel-config-version.cmake
  DESTINATION ${package_dir})

set(private_libs "-pthread -lm -ldl")
if(WIN32)
  set(private_libs "-lucrt -ladvapi32")
elseif(SKBUILD) # no loader searches site-packages
  set(rpath [[ -Wl,-rpath,${libdir}]])
endif()

function(write_pkg_config path libdir includedir)
  file(CONFIGURE OUTPUT ${path} CONTENT [[
libdir=@libdir@
includedir=@includedir@

Name: bevel
Description: @PROJECT_DESCRIPTION@
Version: @PROJECT_VERSION@
Cflags: -I${includedir}
Libs: -L${libdir} -lbevel@rpath@
Libs.private: @private_libs@
]] @ONLY)
endfunction()

write_pkg_config(bevel.pc ${PROJECT_BINARY_DIR} ${PROJECT_SOURCE_DIR}/include)
# Relative to the file itself, so that `cmake --install --prefix` and moving the tree both work.
file(RELATIVE_PATH to_include ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
write_pkg_config(to_install/bevel.pc [[${pcfiledir}/..]] "\${libdir}/${to_include}")
install(FILES ${PROJECT_BINARY_DIR}/to_install/bevel.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
