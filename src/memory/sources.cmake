bevel_sources(files.c numa.c pages.c prefault.c region.c report.c)
