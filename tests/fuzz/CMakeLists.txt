if(NOT TARGET test_survival)
  return()
endif()

add_library(bevel_recipes OBJECT recipes.c)
target_link_libraries(bevel_recipes PUBLIC bevel_cases bevel_internal)
target_link_options(bevel_recipes INTERFACE LINKER:--wrap=fsync,--wrap=bv_workers)

target_link_libraries(test_survival PRIVATE bevel_recipes)
foreach(request allocate_aligned bv_scratch_take bv_scratch_take_zeroed bv_os_start_thread
    $<IF:$<BOOL:${WIN32}>,bv_os_map,mmap>)
  target_link_options(test_survival PRIVATE LINKER:--wrap=${request})
endforeach()

if(BEVEL_SANITIZE MATCHES fuzzer-no-link)
  foreach(target calls reader model delta onnx)
    add_executable(fuzz_${target} ${target}.c)
    target_link_libraries(fuzz_${target} PRIVATE bevel_static bevel_internal)
    target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  endforeach()
  target_link_libraries(fuzz_calls PRIVATE bevel_recipes)
endif()
