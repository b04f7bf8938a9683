bevel_sources(arithmetic.c attention.c bounds.c bucketize.c keys.c offsets.c operands.c padded.c
  reduce.c regroup.c select.c)
bevel_control_sources(-Os gpu/reduce.c gpu/segments.c gpu/select.c)
bevel_gpu_sources(gpu/jagged_gather.cl gpu/jagged_lists.cl gpu/jagged_reduce.cl gpu/jagged_scan.cl)

foreach(element f32 f64 i32 i64)
  bevel_kernels(segment_reduce_kernels_${element} TYPE segment_reduce_kernels ELEMENT ${element}
    jagged/kernels/reduce_reference.c scalar
    jagged/kernels/reduce.c ${BEVEL_VECTOR_TIERS})
endforeach()
bevel_kernels(segment_copy_kernels jagged/kernels/segment_copy.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(segment_arithmetic_f32 TYPE segment_arithmetic ELEMENT f32
  jagged/kernels/arithmetic_reference.c scalar
  jagged/kernels/arithmetic.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(segment_arithmetic_f64 TYPE segment_arithmetic ELEMENT f64
  jagged/kernels/arithmetic_reference.c scalar)
