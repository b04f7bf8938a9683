/* What memory.c and io.c share with other bindings that make regions or use files. */
#ifndef BEVEL_EXTENSION_REGIONS_H
#define BEVEL_EXTENSION_REGIONS_H

#include "extension.h"

/* From the tuple that bevel._regions.options makes. */
bevel_region_options call_region_options(call *c, PyObject *options);

/* From the bytes that os.fsencode gives. */
const char *call_path(call *c, PyObject *path);

/* Adds the result (address, bytes, descriptor), which bevel._regions.Region takes. */
void call_add_region(call *c, const bevel_region *region);

const bevel_file *call_file(call *c, PyObject *capsule);

typedef struct file_contents {
    bevel_named_tensor *tensors;
    bevel_metadata *metadata;
    Py_ssize_t tensor_count, metadata_count;
} file_contents;

/* From tuples of names, arrays, keys and values. */
file_contents call_contents(call *c, PyObject *const args[4]);

#endif
