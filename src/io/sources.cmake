bevel_control_sources(-O2 checksum.c format.c header.c json.c kinds.c open.c read.c save.c write.c)

bevel_kernels(checksum_kernels
  io/kernels/checksum_reference.c scalar
  io/kernels/checksum.c ${BEVEL_VECTOR_TIERS})
