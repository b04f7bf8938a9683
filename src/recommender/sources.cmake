bevel_sources(chunks.c gather.c parts.c request.c score.c)
bevel_control_sources(-O2 delta_apply.c delta_save.c dlrm.c id_map.c live.c raw_id.c store.c)
bevel_control_sources(-Os delta_format.c dlrm_graph.c entries.c format.c open.c save.c tables.c wiring.c)
