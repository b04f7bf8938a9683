bevel_sources(axes.c call.c context.c copy.c copy_matrix.c cpu.c device.c indices.c interrupt.c
  parallel.c partition.c pool.c scratch.c transpose.c view.c)

bevel_kernels(copy_kernels
  core/kernels/copy_reference.c scalar
  core/kernels/copy.c ${BEVEL_VECTOR_TIERS})

bevel_kernels(philox_kernels
  core/kernels/philox_reference.c scalar
  core/kernels/philox.c ${BEVEL_VECTOR_TIERS})
# This pass of GCC would move each product next to its use, and so undo the interleaving.
set_source_files_properties(core/kernels/philox.c PROPERTIES
  COMPILE_OPTIONS $<$<C_COMPILER_ID:GNU>:-fno-tree-ter>)

bevel_kernels(transpose_kernels
  core/kernels/transpose_reference.c scalar
  core/kernels/transpose.c ${BEVEL_VECTOR_TIERS})

foreach(element i32 i64)
  bevel_kernels(index_kernels_${element} TYPE index_kernels ELEMENT ${element}
    core/kernels/indices.c scalar ${BEVEL_VECTOR_TIERS})
endforeach()
