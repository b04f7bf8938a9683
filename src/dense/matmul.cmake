bevel_sources(matmul.c panels.c)

bevel_kernels(matmul_kernel
  dense/kernels/matmul_reference.c scalar
  dense/kernels/matmul.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(sparse_matmul_kernel dense/kernels/sparse_matmul.c avx2)
