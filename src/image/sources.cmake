bevel_sources(layout.c pooling.c resizing.c window.c)
