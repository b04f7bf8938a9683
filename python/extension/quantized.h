/* The arguments that the bindings of bevel.quantized share. */
#ifndef BEVEL_EXTENSION_QUANTIZED_H
#define BEVEL_EXTENSION_QUANTIZED_H

#include "extension.h"

/* From a scale and a zero point. */
static inline bevel_quantization read_per_tensor(call *c, PyObject *const args[2]) {
    const double scale = call_double(c, args[0], "scale (without an axis)");
    return bevel_per_tensor((float)scale, call_int32(c, args[1], "zero_point"));
}

/* From a scale, a zero point and an axis. */
static inline bevel_quantization read_quantization(call *c, PyObject *const args[3]) {
    if (args[2] == Py_None)
        return read_per_tensor(c, args);
    const bevel_tensor *scales = call_input(c, args[0], "scale");
    bevel_quantization q = bevel_per_channel(scales, NULL, call_int32(c, args[2], "axis"));
    if (PyLong_Check(args[1]))
        q.zero_point = call_int32(c, args[1], "zero_point");
    else
        q.zero_points = call_input(c, args[1], "zero_point");
    return q;
}

#endif
