include(os/absent/sources.cmake)
bevel_sources(draft.c errors.c files.c pages.c paths.c process.c threads.c)
