bevel_sources(distributions.c draw.c dropout.c generator.c geometry.c gpu.c integers.c)
bevel_gpu_sources(random_draw.cl)

bevel_kernels(philox_kernels
  random/philox_reference.c scalar
  random/philox_kernels.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(transform_kernels random/transform_kernels.c scalar ${BEVEL_VECTOR_TIERS})
# This pass of GCC would move each product next to its use, and so undo the interleaving.
set_source_files_properties(random/philox_kernels.c PROPERTIES
  COMPILE_OPTIONS $<$<C_COMPILER_ID:GNU>:-fno-tree-ter>)
