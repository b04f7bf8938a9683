bevel_sources(backward.c batch.c contributions.c direct.c files.c noise.c patch.c plan.c
  rows.c search.c sort.c step.c table.c)
bevel_loop_sources(lookup.c)
bevel_control_sources(-Os gpu/features.c gpu/lookup.c gpu/sort.c gpu/step.c)
bevel_gpu_sources(gpu/embedding_contributions.cl gpu/embedding_join.cl gpu/embedding_lookup.cl
  gpu/embedding_sort.cl gpu/embedding_update.cl)

bevel_kernels(row_kernels
  embedding/kernels/rows_reference.c scalar
  embedding/kernels/rows.c ${BEVEL_VECTOR_TIERS})
# At -O3, compilers copy each pooling loop for each of its invariant branches.
set_source_files_properties(embedding/kernels/rows.c PROPERTIES COMPILE_OPTIONS
  "$<IF:$<C_COMPILER_ID:GNU>,-fno-unswitch-loops,$<$<CONFIG:Release>:-O2>>")
bevel_kernels(quantizer_kernels
  embedding/kernels/quantizer_reference.c scalar
  embedding/kernels/quantizer.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(optimizer_kernels embedding/kernels/optimizer.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(search_kernels
  embedding/kernels/search_reference.c scalar
  embedding/kernels/search.c ${BEVEL_VECTOR_TIERS})
