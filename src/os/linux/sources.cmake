bevel_sources(draft.c files.c limits.c pages.c process.c residency.c)
