bevel_sources(choose.c linear.c linear_weights.c parameters.c quantize.c)

bevel_kernels(quantized_kernels
  quantized/reference.c scalar
  quantized/kernels.c ${BEVEL_VECTOR_TIERS})
