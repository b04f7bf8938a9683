bevel_sources(backward.c files.c gradients.c lookup.c noise.c plan.c rows.c sort.c step.c table.c)
bevel_sources(gpu.c)
bevel_gpu_sources(embedding_lookup.cl)

bevel_kernels(row_kernels
  embedding/reference.c scalar
  embedding/kernels.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(step_kernels embedding/step_kernels.c scalar ${BEVEL_VECTOR_TIERS})
