bevel_sources(dlrm.c dlrm_graph.c entries.c format.c gather.c open.c parts.c request.c save.c
  score.c wiring.c)
bevel_sources(id_map.c store.c tables.c)
