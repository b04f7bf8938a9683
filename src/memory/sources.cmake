bevel_sources(failures.c numa.c prefault.c region.c report.c)
