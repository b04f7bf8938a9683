/* What embedding.c shares with the bindings of models. */
#ifndef BEVEL_EXTENSION_EMBEDDING_H
#define BEVEL_EXTENSION_EMBEDDING_H

#include "extension.h"

/* Takes apart a tuple of `count` items, of which the first is `size` bytes to copy to `numbers`. */
bool unpack(call *c, PyObject *tuple, Py_ssize_t count, PyObject **items, void *numbers,
            size_t size);

/* `frozen` is NULL, or says which of them are not written. */
bevel_table *read_tables(call *c, PyObject *tuple, const bool *frozen, int64_t *count);

/* From the fields of bevel_batch, in their order. */
bevel_batch read_batch(call *c, PyObject *tuple);

#endif
