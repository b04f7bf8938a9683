add_library(bevel_trials OBJECT trial.c choices.c tensors.c
  quantized.c operators.c deform.c jagged.c random.c embedding.c recommender.c memory.c)
target_link_libraries(bevel_trials PUBLIC bevel_static bevel_internal Threads::Threads m)
target_link_options(bevel_trials INTERFACE LINKER:--wrap=fsync,--wrap=bv_workers)

target_link_libraries(test_survival PRIVATE bevel_trials)
foreach(request posix_memalign bv_scratch_take bv_scratch_take_zeroed mmap pthread_create)
  target_link_options(test_survival PRIVATE LINKER:--wrap=${request})
endforeach()

if(BEVEL_SANITIZE MATCHES fuzzer-no-link)
  # The loops over elements would only slow the fuzzer down with comparisons of their own.
  set_source_files_properties(tensors.c PROPERTIES COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
  foreach(target calls reader model)
    add_executable(fuzz_${target} ${target}.c)
    target_link_libraries(fuzz_${target} PRIVATE bevel_static bevel_internal)
    target_link_options(fuzz_${target} PRIVATE -fsanitize=fuzzer)
  endforeach()
  target_link_libraries(fuzz_calls PRIVATE bevel_trials)
endif()
