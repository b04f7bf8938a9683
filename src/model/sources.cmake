bevel_sources(entries.c format.c gather.c open.c parts.c request.c save.c score.c)

bevel_kernels(interaction_kernels
  model/reference.c scalar
  model/kernels.c ${BEVEL_VECTOR_TIERS})
