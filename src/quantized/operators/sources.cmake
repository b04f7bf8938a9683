bevel_sources(binary.c concat.c operands.c pooling.c resize.c table.c windows.c)

bevel_kernels(lookup_kernels
  quantized/operators/reference.c scalar
  quantized/operators/lookup_kernels.c ${BEVEL_VECTOR_TIERS} avx512_vbmi)

foreach(kind arithmetic pooling resize)
  bevel_kernels(${kind}_kernels
    quantized/operators/reference.c scalar
    quantized/operators/${kind}_kernels.c ${BEVEL_VECTOR_TIERS})
endforeach()
