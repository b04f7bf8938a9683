bevel_sources(format.c header.c json.c open.c replace.c save.c)
