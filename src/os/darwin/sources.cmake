include(os/posix/sources.cmake)
include(os/absent/sources.cmake)
bevel_sources(files.c pages.c process.c)
