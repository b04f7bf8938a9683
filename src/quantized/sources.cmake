bevel_sources(activation.c binary.c channel_runs.c choose.c concat.c fake_quantize.c float_qparams.c
  lookup.c moments.c operands.c packed.c pooling.c prelu.c quantize.c reduce.c resize.c
  scale_shift.c softmax.c top_k.c)
bevel_control_sources(-Os gpu/elementwise.c gpu/quantize.c)
bevel_loop_sources(norms.c)
bevel_gpu_sources(gpu/elementwise.cl gpu/quantize.cl)

foreach(name binary fake_quantize moments packed pooling quantize resize scale_shift softmax top_k)
  bevel_kernels(${name}_kernels
    quantized/kernels/${name}_reference.c scalar
    quantized/kernels/${name}.c ${BEVEL_VECTOR_TIERS})
endforeach()
bevel_sources(rotation.c)
bevel_kernels(rotate_kernels quantized/kernels/rotate.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(lookup_kernels
  quantized/kernels/lookup_reference.c scalar
  quantized/kernels/lookup.c ${BEVEL_VECTOR_TIERS} avx512_vbmi)

# The layers that run on the matrix driver.
bevel_sources(layers/conv.c layers/conv_depthwise.c layers/conv_im2col.c layers/conv_runs.c
  layers/conv_expansion.c layers/conv_rounded_winograd.c layers/conv_rounding.c layers/conv_tiles.c
  layers/conv_weights.c layers/conv_winograd.c layers/qgemm.c layers/linear.c
  layers/linear_rotated.c layers/linear_weights.c layers/matmul.c)
bevel_kernels(qgemm_kernels
  quantized/kernels/qgemm_reference.c scalar
  quantized/kernels/qgemm.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(qlinear_epilogue_kernel quantized/kernels/linear_epilogue.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(qlinear_fused_kernel quantized/kernels/linear_fused.c avx_vnni avx512_vnni)
bevel_kernels(finish_with_extras quantized/kernels/qgemm_extras.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(rounding_kernels
  quantized/kernels/rounding_reference.c scalar
  quantized/kernels/rounding.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(qgemm_fused_kernel quantized/kernels/qgemm_fused.c avx_vnni avx512_vnni)
bevel_kernels(multiply_with_extras quantized/kernels/qgemm_fused_extras.c avx_vnni avx512_vnni)
bevel_kernels(strip_depthwise_kernel
  quantized/kernels/strip_depthwise_reference.c scalar
  quantized/kernels/strip_depthwise.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(depthwise_kernel
  quantized/kernels/depthwise_reference.c scalar
  quantized/kernels/depthwise.c ${BEVEL_VECTOR_TIERS} avx_vnni avx512_vnni)
bevel_kernels(rounded_winograd_kernels
  quantized/kernels/rounded_winograd_reference.c scalar
  quantized/kernels/rounded_winograd.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(winograd_kernels quantized/kernels/winograd.c avx2 avx_vnni avx512 avx512_vnni)
