# How the extension and the command find the library that they share in a wheel.
install(FILES python/_bevel_commands.py DESTINATION .)

if(APPLE)
  set_target_properties(_native PROPERTIES INSTALL_RPATH @loader_path/lib)
  set_target_properties(bevel_cli PROPERTIES INSTALL_RPATH @loader_path/../lib)
elseif(NOT WIN32)
  set_target_properties(_native PROPERTIES INSTALL_RPATH $ORIGIN/lib)
  set_target_properties(bevel_cli PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
  # An RPATH, unlike a RUNPATH, comes before any other libbevel on LD_LIBRARY_PATH.
  target_link_options(_native PRIVATE LINKER:--disable-new-dtags)
  target_link_options(bevel_cli PRIVATE LINKER:--disable-new-dtags)
  # For -lbevel, a linker script does what a symbolic link would.
  file(CONFIGURE OUTPUT to_install/libbevel.so CONTENT "INPUT(libbevel.so.@PROJECT_VERSION_MAJOR@)\n")
  install(FILES ${PROJECT_BINARY_DIR}/to_install/libbevel.so TYPE LIB)
endif()
