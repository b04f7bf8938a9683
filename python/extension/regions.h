/* What memory.c shares with the bindings that make regions or take paths. */
#ifndef BEVEL_EXTENSION_REGIONS_H
#define BEVEL_EXTENSION_REGIONS_H

#include "extension.h"

/* From the tuple that bevel._regions.options makes. */
bevel_region_options call_region_options(call *c, PyObject *options);

/* From the bytes that os.fsencode gives. */
const char *call_path(call *c, PyObject *path);

/* Adds the result (address, bytes, descriptor), which bevel._regions.Region takes. */
void call_add_region(call *c, const bevel_region *region);

#endif
