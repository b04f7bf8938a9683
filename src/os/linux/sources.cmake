include(os/posix/sources.cmake)
bevel_sources(files.c libraries.c limits.c pages.c process.c residency.c)
