/* What the bindings of the quantized operators share: QTensors as arguments and results, and
 * results in an input's layout. */
#ifndef BEVEL_EXTENSION_QTENSOR_H
#define BEVEL_EXTENSION_QTENSOR_H

#include "extension.h"

/* The numbers of a QTensor that is quantized per tensor. The scale is as the caller gave it. */
typedef struct coding {
    double scale;
    bevel_quantization quantization;
} coding;

typedef struct qtensor {
    const bevel_tensor *values;
    coding coding;
} qtensor;

/* Fails the call, unless it has failed, with a ValueError that formats one object. */
void call_refuse(call *c, const char *format, PyObject *value);

/* For an `out` whose shape the library would take for the one wanted. */
void call_expect_shape(call *c, const bevel_tensor *out, int ndim, const int64_t *shape);

bool is_qtensor(PyObject *object);

/* A new reference to its values, or NULL after a failure. */
PyObject *call_qtensor_parts(call *c, PyObject *object, const char *name, coding *parts);

/* A binding whose first input is a QTensor ends with call_finish_qtensor. That array is kept until
 * then, since another thread could give the QTensor other values. */
qtensor call_qtensor(call *c, PyObject *object, const char *name);

/* From a scale and a zero point. Both may be None if there is a `usual`. */
coding call_coding(call *c, PyObject *const args[2], const coding *usual);

/* As call_finish, with the first result made a QTensor. */
PyObject *call_finish_qtensor(call *c, coding parts);

/* torch's name for the library's axis. */
static inline int32_t call_dim(call *c, PyObject *dim) {
    call_rename(c, "axis", "dim");
    return call_int32(c, dim, "dim");
}

#endif
