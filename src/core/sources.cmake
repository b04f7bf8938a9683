bevel_sources(call.c context.c copy.c copy_matrix.c cpu.c device.c os.c os_files.c parallel.c
  fork.c pool.c scratch.c view.c window.c)

bevel_kernels(copy_kernels
  core/copy_reference.c scalar
  core/copy_kernels.c ${BEVEL_VECTOR_TIERS})
