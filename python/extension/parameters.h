/* How a binding declares itself. Its C prototype is the only declaration:
 *
 *     BINDING("Array")
 *     void py_negate(call *c, const bevel_tensor *x, OPTIONAL PyObject *out) {
 *         const bevel_tensor *y = call_output(c, out, x->ndim, x->shape, x->dtype);
 *         CALL_RUN(c, bevel_negate(c->context, x, y));
 *     }
 *
 * From it generate.py writes the glue that reads the arguments, by position or by keyword, and the
 * stub `def negate(x: Array, out: Any | None = None) -> Array`. The body runs once all have been
 * read. They are read in order, so the first array decides the kind of the results.
 *
 *     Parameter                          Python passes
 *     T x, or const T *x                 What the READER or GROUP of T takes
 *     OPTIONAL const T *x                That, or None or nothing, which gives NULL
 *     const T *xs, int64_t xs_count      A tuple of them
 *
 * The markers are for generate.py alone. */
#ifndef BEVEL_EXTENSION_PARAMETERS_H
#define BEVEL_EXTENSION_PARAMETERS_H

#include "bevel/bevel.h"

/* Before `void py_NAME(call *c, ...)`, with the Python type of its results. */
#define BINDING(result)
/* Before `T call_NAME(call *c, PyObject *object, const char *name)`, with the Python type that it
 * reads. After a failure it must do nothing. */
#define READER(type)
/* Before `T group_NAME(call *c, ...)`, whose parameters Python passes as one tuple, with a name for
 * that tuple's type. Only tensors and text outlive the function. */
#define GROUP(alias)
#define OPTIONAL
/* Before a parameter that messages call something else. */
#define NAMED(words)
/* Lines for the stub. */
#define STUB(lines)

/* ---- The types of parameters, beside the library's own ---- */

typedef const bevel_tensor *mutable_tensor; /* an array that the call may change */
typedef const char *file_path;

typedef struct byte_string {
    const char *data;
    size_t size;
} byte_string;

/* A number, or an array of one, as other libraries hand out parameters. */
typedef double real_scalar;
typedef int32_t integer_scalar;

/* A scale and a zero point. `scale` is as the caller gave it. */
typedef struct qparams {
    double scale;
    bevel_quantization quantization;
    bool is_given;
} qparams, optional_qparams;

typedef struct qtensor {
    const bevel_tensor *values;
    qparams qparams;
} qtensor, any_qtensor; /* the first is quantized per tensor */

typedef qtensor operand; /* or a number, with `values` NULL and the number as its scale */

typedef bevel_table mutable_table;

typedef struct trained_table {
    bevel_table table;
    bool frozen;
    bevel_tensor state;
} trained_table;

/* Where the arrays start in the whole draw, and its size. */
typedef struct draw_part {
    int64_t start, total;
} draw_part;

typedef struct placed_draw {
    bevel_draw draw;
    bevel_device device;       /* of a new result */
    bevel_generator *follower; /* if the draw has none: it is advanced afterwards */
} placed_draw;

typedef struct generator_object generator_object;
typedef bevel_graph **graph_builder; /* which points to NULL once the graph is finished */

#endif
