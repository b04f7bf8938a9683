/* The bindings of a network's conversion to int8. */
#include "extension.h"

#include <math.h>

static void destroy_calibration(void *handle) { bevel_calibration_destroy(handle); }

static const handle_kind calibration_kind = {"bevel.calibration", destroy_calibration};

BINDING("Handle")
void py_calibration_create(call *c, const bevel_network *network) {
    bevel_calibration *calibration = NULL;
    CALL_RUN(c, bevel_calibration_create(c->context, network, &calibration));
    call_add_handle(c, &calibration_kind, calibration);
}

BINDING("None")
void py_calibration_add(call *c, PyObject *handle, const bevel_named_tensor *inputs,
                        int64_t inputs_count) {
    bevel_calibration *calibration = call_handle(c, handle, &calibration_kind);
    CALL_RUN(c, bevel_calibration_add(c->context, calibration, inputs, inputs_count));
}

typedef struct progress_call {
    PyObject *function;
    long long done, total;
} progress_call;

static bool call_progress(void *argument) {
    const progress_call *p = argument;
    PyObject *result = PyObject_CallFunction(p->function, "LL", p->done, p->total);
    Py_XDECREF(result);
    return result != NULL;
}

static bool report_progress(void *function, int64_t done, int64_t total) {
    return call_back(call_progress, &(progress_call){function, done, total});
}

BINDING("NetworkParts")
void py_network_quantize(call *c, const bevel_network *network, OPTIONAL PyObject *handle,
                         double max_error, NAMED("a name to skip") const char *const *skip,
                         int64_t skip_count, int32_t ranges, bool only_safe,
                         OPTIONAL PyObject *progress) {
    bevel_calibration *calibration = handle ? call_handle(c, handle, &calibration_kind) : NULL;
    bevel_quantize_options options = bevel_quantize_defaults();
    options.max_error = max_error;
    options.skip = skip, options.skip_count = skip_count;
    options.ranges = ranges;
    options.only_safe = only_safe;
    options.progress = progress ? report_progress : NULL, options.user = progress;
    bevel_network *quantized = NULL;
    CALL_RUN(c, bevel_network_quantize(c->context, network, calibration, &options, &quantized));
    call_add_network(c, quantized);
}

static PyObject *measured(float error) {
    return isnan(error) ? Py_NewRef(Py_None) : PyFloat_FromDouble(error);
}

/* Its layers, and the error of each output or of none. */
BINDING("tuple[list[Any], list[float]]")
void py_network_report(call *c, const bevel_network *network) {
    int64_t count;
    const bevel_network_layer *layers = bevel_network_layers(network, &count);
    call_add_value(c, "[]");
    for (const bevel_network_layer *l = layers; count-- > 0 && !c->failed; l++)
        call_append(c, "ssssNN", l->name, l->kind, l->form, l->reason, measured(l->local_error),
                    measured(l->error));
    const float *errors = bevel_network_errors(network);
    bevel_network_outputs(network, &count);
    call_add_value(c, "[]");
    for (int64_t i = 0; errors && i < count && !c->failed; i++)
        call_append(c, "d", (double)errors[i]);
}
