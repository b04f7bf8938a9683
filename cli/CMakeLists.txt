add_library(bevel_commands OBJECT bench.c ceilings.c check.c check_copy.c fixture.c info.c main.c twins.c)
target_sources(bevel_commands PRIVATE check_model.c score.c score_requests.c score_streams.c)
target_sources(bevel_commands PRIVATE check_deform_cases.c)
foreach(family deform embedding jagged quantized quantized_conv quantized_operators random)
  target_sources(bevel_commands PRIVATE bench_${family}.c check_${family}.c)
endforeach()
target_sources(bevel_commands PRIVATE check_embedding_collections.c check_jagged_skew.c)
target_link_libraries(bevel_commands PUBLIC bevel_static Threads::Threads m)
# Lists of checks leave out the fields that are 0.
target_compile_options(bevel_commands PRIVATE -Wno-missing-field-initializers)

add_executable(bevel_cli)
target_link_libraries(bevel_cli PRIVATE bevel_commands)
set_target_properties(bevel_cli PROPERTIES OUTPUT_NAME bevel
  RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# The same program without shared libraries, for emulators.
add_executable(bevel_standalone EXCLUDE_FROM_ALL)
target_link_libraries(bevel_standalone PRIVATE bevel_commands -static)
