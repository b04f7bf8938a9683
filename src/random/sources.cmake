bevel_sources(bernoulli.c draw.c dropout.c floats.c generator.c geometry.c integers.c)
bevel_control_sources(-Os gpu/draw.c)
bevel_gpu_sources(gpu/random_draw.cl gpu/random_reserve.cl)
bevel_kernels(transform_kernels random/kernels/transform.c scalar ${BEVEL_VECTOR_TIERS})
