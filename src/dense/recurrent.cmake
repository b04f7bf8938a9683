bevel_sources(recurrent.c)

bevel_kernels(cell_kernels dense/kernels/recurrent.c scalar ${BEVEL_VECTOR_TIERS})
