bevel_sources(choose.c gpu.c parameters.c quantize.c)
bevel_gpu_sources(quantized_convert.cl quantized_elementwise.cl)

bevel_kernels(quantized_kernels
  quantized/reference.c scalar
  quantized/kernels.c ${BEVEL_VECTOR_TIERS})

# The layers that run on the matrix driver.
bevel_sources(layers/conv.c layers/conv_depthwise.c layers/conv_im2col.c layers/conv_runs.c
  layers/conv_weights.c layers/conv_winograd.c layers/qgemm.c layers/linear.c
  layers/linear_weights.c layers/matmul.c)
bevel_kernels(qgemm_kernels
  quantized/kernels/qgemm_reference.c scalar
  quantized/kernels/qgemm.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(qgemm_fused_kernel quantized/kernels/qgemm_fused.c avx_vnni avx512_vnni)
bevel_kernels(depthwise_kernel
  quantized/kernels/depthwise_reference.c scalar
  quantized/kernels/depthwise.c ${BEVEL_VECTOR_TIERS} avx_vnni avx512_vnni)
bevel_kernels(winograd_kernels quantized/kernels/winograd.c avx2 avx_vnni avx512 avx512_vnni)
