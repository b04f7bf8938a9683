bevel_sources(draft.c files.c fork.c pages.c process.c threads.c)
