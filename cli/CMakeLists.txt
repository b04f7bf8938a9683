file(GLOB sources CONFIGURE_DEPENDS *.c network/*.c score/*.c)
add_library(bevel_commands OBJECT ${sources})
target_include_directories(bevel_commands PRIVATE .)
target_link_libraries(bevel_commands PUBLIC bevel_cases)

add_executable(bevel_cli)
target_link_libraries(bevel_cli PRIVATE bevel_commands)
set_target_properties(bevel_cli PROPERTIES OUTPUT_NAME bevel
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The same program without shared libraries, for emulators.
add_executable(bevel_standalone EXCLUDE_FROM_ALL)
target_link_libraries(bevel_standalone PRIVATE bevel_commands -static)
