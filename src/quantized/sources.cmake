bevel_sources(choose.c conv.c conv_depthwise.c conv_matrix.c conv_runs.c conv_weights.c
  conv_winograd.c gpu.c layer.c
  linear.c linear_weights.c matmul.c parameters.c quantize.c)
bevel_gpu_sources(quantized_convert.cl quantized_elementwise.cl)

bevel_kernels(quantized_kernels
  quantized/reference.c scalar
  quantized/kernels.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(layer_kernels
  quantized/layer_reference.c scalar
  quantized/layer_kernels.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(fused_kernel quantized/fused_kernel.c avx_vnni avx512_vnni)
bevel_kernels(depthwise_kernel
  quantized/depthwise_reference.c scalar
  quantized/depthwise_kernel.c ${BEVEL_VECTOR_TIERS} avx_vnni avx512_vnni)
bevel_kernels(winograd_kernels quantized/winograd_kernels.c avx2 avx_vnni avx512 avx512_vnni)
