bevel_sources(conv.c conv_transpose.c conv_weights.c depthwise.c winograd.c)

bevel_kernels(float_depthwise_kernel
  dense/kernels/depthwise_reference.c scalar
  dense/kernels/depthwise.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(float_winograd_kernels dense/kernels/winograd.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(col2im_kernel dense/kernels/col2im.c scalar ${BEVEL_VECTOR_TIERS})
