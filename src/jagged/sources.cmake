bevel_sources(bounds.c bucketize.c indices.c offsets.c padded.c partition.c reduce.c regroup.c
  select.c)
bevel_sources(gpu.c gpu_reduce.c gpu_select.c)
bevel_gpu_sources(jagged_gather.cl jagged_lists.cl jagged_reduce.cl jagged_scan.cl)

foreach(element f32 f64 i32 i64)
  bevel_kernels(reduce_kernels_${element} TYPE reduce_kernels ELEMENT ${element}
    jagged/reduce_reference.c scalar
    jagged/reduce_kernels.c ${BEVEL_VECTOR_TIERS})
endforeach()
foreach(element i32 i64)
  bevel_kernels(index_kernels_${element} TYPE index_kernels ELEMENT ${element}
    jagged/index_kernels.c scalar ${BEVEL_VECTOR_TIERS})
endforeach()
bevel_kernels(move_kernels jagged/move_kernels.c scalar ${BEVEL_VECTOR_TIERS})
