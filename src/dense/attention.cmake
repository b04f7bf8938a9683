bevel_sources(attention.c attention_mask.c)

bevel_kernels(attention_kernel
  dense/kernels/attention_reference.c scalar
  dense/kernels/attention.c ${BEVEL_VECTOR_TIERS})
