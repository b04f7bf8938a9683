bevel_sources(bounded.c gemm.c int8_weights.c pack.c pairing.c small_codes.c)

bevel_kernels(int8_gemm
  gemm/kernels/int8_reference.c scalar
  gemm/kernels/int8_madd.c gemm/kernels/int8_paired.c gemm/kernels/int8_bounded.c avx2 avx512
  gemm/kernels/int8_vnni.c avx_vnni avx512_vnni
  gemm/kernels/int8_neon.c neon neon_dot
  gemm/kernels/int8_i8mm.c neon_i8mm)
bevel_kernels(small_codes_kernels gemm/kernels/int8_small.c avx2 avx512)
foreach(element f32 f64)
  bevel_kernels(float_gemm_${element} TYPE float_gemm ELEMENT ${element}
    gemm/kernels/float_reference.c scalar
    gemm/kernels/float.c ${BEVEL_VECTOR_TIERS})
endforeach()
bevel_kernels(bfloat16_gemm TYPE float_gemm gemm/kernels/bfloat16.c avx512_bf16)
# The loop of a single row is slower where it straddles two cache lines, and GCC takes it for cold.
set_source_files_properties(gemm/kernels/int8_madd.c PROPERTIES COMPILE_OPTIONS
  "-falign-loops=64;$<$<C_COMPILER_ID:GNU>:--param=align-threshold=65536>")
