if(NOT TARGET test_survival)
  return()
endif()

add_library(bevel_recipes OBJECT recipes.c)
target_link_libraries(bevel_recipes PUBLIC bevel_cases bevel_internal)
target_link_options(bevel_recipes INTERFACE LINKER:--wrap=fsync,--wrap=bv_workers)

add_library(bevel_failures OBJECT failures.c)
target_link_libraries(bevel_failures PUBLIC bevel_internal bevel_system)
foreach(request allocate_aligned bv_scratch_take bv_scratch_take_zeroed bv_take_from
    bv_os_start_thread $<IF:$<BOOL:${WIN32}>,bv_os_map,mmap>)
  target_link_options(bevel_failures INTERFACE LINKER:--wrap=${request})
endforeach()
target_link_libraries(test_survival PRIVATE bevel_recipes bevel_failures)

if(NOT CMAKE_CROSSCOMPILING) # pytest runs it
  add_executable(network_life network_life.c)
  target_link_libraries(network_life PRIVATE
    bevel_recipes bevel_failures bevel_static bevel_internal bevel_system)
endif()

if(BEVEL_SANITIZE MATCHES fuzzer-no-link)
  foreach(target calls reader model delta onnx)
    add_executable(fuzz_${target} ${target}.c)
    target_link_libraries(fuzz_${target} PRIVATE bevel_static bevel_internal)
    target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  endforeach()
  target_link_libraries(fuzz_calls PRIVATE bevel_recipes)
  target_link_libraries(fuzz_onnx PRIVATE bevel_recipes)
endif()
