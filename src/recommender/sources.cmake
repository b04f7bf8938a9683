bevel_sources(entries.c format.c gather.c open.c parts.c request.c save.c score.c)
bevel_sources(id_map.c store.c tables.c)

bevel_kernels(interaction_kernels
  recommender/kernels/interaction_reference.c scalar
  recommender/kernels/interaction.c ${BEVEL_VECTOR_TIERS})
