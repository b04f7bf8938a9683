bevel_sources(chunks.c dlrm.c dlrm_graph.c entries.c format.c gather.c open.c parts.c request.c
  save.c score.c wiring.c)
bevel_control_sources(-O2 delta_apply.c delta_format.c delta_save.c id_map.c live.c raw_id.c store.c tables.c)
