bevel_sources(grid_sample.c pool.c resample.c)

bevel_kernels(pixel_kernels dense/kernels/pixels.c scalar ${BEVEL_VECTOR_TIERS})
