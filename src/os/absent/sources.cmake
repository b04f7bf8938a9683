bevel_sources(drivers.c placement.c)
