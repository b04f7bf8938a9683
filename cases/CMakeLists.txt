add_subdirectory(system)

file(GLOB sources CONFIGURE_DEPENDS *.c harness/*.c)
add_library(bevel_cases STATIC ${sources})
target_include_directories(bevel_cases PUBLIC harness)
target_link_libraries(bevel_cases PUBLIC ${BEVEL_LINKED} bevel_system Threads::Threads m)
# Tables of cases leave out the fields that are 0.
target_compile_options(bevel_cases PRIVATE -Wno-missing-field-initializers)

if(BEVEL_SANITIZE MATCHES fuzzer-no-link)
  # The loops over elements would only slow the fuzzer down with comparisons of their own.
  set_source_files_properties(harness/tensors.c harness/values.c harness/results.c
    PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
endif()
