bevel_sources(draft.c files.c fork.c libraries.c limits.c pages.c process.c residency.c threads.c)
