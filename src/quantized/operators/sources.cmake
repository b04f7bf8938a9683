bevel_sources(binary.c concat.c fake_quantize.c grid.c moments.c norms.c operands.c packed.c pooling.c
  ranks.c resize.c scaling.c table.c transpose.c windows.c)

bevel_kernels(lookup_kernels
  quantized/operators/reference.c scalar
  quantized/operators/lookup_kernels.c ${BEVEL_VECTOR_TIERS} avx512_vbmi)

foreach(kind arithmetic grid pooling reduce resize)
  bevel_kernels(${kind}_kernels
    quantized/operators/reference.c scalar
    quantized/operators/${kind}_kernels.c ${BEVEL_VECTOR_TIERS})
endforeach()
