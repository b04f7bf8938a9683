/* The bindings of bevel.network. */
#include "extension.h"

#include <string.h>

enum { LONG_COPY_BYTES = 256 << 10 }; /* worth threads, and letting go of the GIL */

static void close_network(void *handle) { bevel_network_close(handle); }

static const handle_kind network_kind = {"bevel.network", close_network};

READER("Handle")
const bevel_network *call_network(call *c, PyObject *object, const char *name) {
    return call_handle(c, object, &network_kind);
}

static PyObject *sizes_of(const bevel_port *port) {
    PyObject *sizes = port->ndim < 0 ? Py_NewRef(Py_None) : PyTuple_New(port->ndim);
    for (int d = 0; sizes && d < port->ndim; d++) {
        PyObject *size = port->shape[d] >= 0 ? PyLong_FromLongLong(port->shape[d])
                                             : Py_BuildValue("z", port->size_names[d]);
        if (!size || PyTuple_SetItem(sizes, d, size) != 0)
            Py_CLEAR(sizes);
    }
    return sizes;
}

static void add_ports(call *c, const bevel_port *ports, int64_t count) {
    call_add_value(c, "[]");
    for (int64_t i = 0; i < count && !c->failed; i++)
        call_append(c, "szN", ports[i].name,
                    ports[i].dtype.bits ? name_of_dtype(ports[i].dtype) : NULL,
                    sizes_of(&ports[i]));
}

void call_add_network(call *c, bevel_network *network) {
    if (!call_add_handle(c, &network_kind, network))
        return;
    int64_t count;
    const bevel_port *ports = bevel_network_inputs(network, &count);
    add_ports(c, ports, count);
    ports = bevel_network_outputs(network, &count);
    add_ports(c, ports, count);
    const bevel_network_node *nodes = bevel_network_nodes(network, &count);
    call_add_value(c, "[]");
    for (int64_t i = 0; i < count && !c->failed; i++)
        call_append(c, "ss", nodes[i].name, nodes[i].kind);
}

STUB("NetworkParts: TypeAlias = tuple[Handle, list[Any], list[Any], list[tuple[str, str]]]")

BINDING("NetworkParts")
void py_network_open(call *c, file_path path, bool skip_padding, int64_t memory_limit,
                     bool verify) {
    bevel_network_options options = bevel_network_defaults();
    options.skip_padding = skip_padding;
    options.memory_limit = memory_limit;
    options.verify = verify;
    bevel_network *network = NULL;
    CALL_RUN(c, bevel_network_open(c->context, path, &options, &network));
    call_add_network(c, network);
}

/* The context owns an output only until its next run. */
static void append_copy(call *c, const bevel_tensor *from) {
    const bevel_tensor *to = call_output(c, NULL, from->ndim, from->shape, from->dtype);
    size_t bytes = from->dtype.bits / 8;
    for (int d = 0; d < from->ndim; d++)
        bytes *= (size_t)from->shape[d];
    if (bytes >= LONG_COPY_BYTES)
        CALL_RUN(c, bevel_copy(c->context, from, to));
    else if (!c->failed && bytes > 0)
        memcpy(to->data, from->data, bytes);
    call_convert_results(c);
    if (!c->failed)
        call_append(c, "N", c->results[--c->result_count]);
}

BINDING("list[Array]")
void py_network_run(call *c, const bevel_network *network, const bevel_named_tensor *inputs,
                    int64_t inputs_count) {
    const bevel_named_tensor *outputs = NULL;
    int64_t count;
    bevel_network_outputs(network, &count);
    CALL_RUN(c, bevel_network_run(c->context, network, inputs, inputs_count, &outputs));
    call_add_value(c, "[]");
    for (int64_t i = 0; outputs && i < count && !c->failed; i++)
        append_copy(c, &outputs[i].tensor);
}

/* The seconds of each node. */
BINDING("list[float]")
void py_network_profile(call *c, const bevel_network *network, const bevel_named_tensor *inputs,
                        int64_t inputs_count) {
    const bevel_named_tensor *outputs;
    int64_t count;
    bevel_network_nodes(network, &count);
    double *seconds = call_allocate(c, count + 1, sizeof *seconds);
    CALL_RUN(c,
             bevel_network_profile(c->context, network, inputs, inputs_count, &outputs, seconds));
    call_add_value(c, "[]");
    for (int64_t i = 0; i < count && !c->failed; i++)
        call_append(c, "d", seconds[i]);
}

BINDING("None")
void py_network_save(call *c, const bevel_network *network, file_path path) {
    CALL_RUN(c, bevel_network_save(c->context, network, path));
}

BINDING("str")
void py_network_summary(call *c, const bevel_network *network) {
    int64_t length = 0;
    CALL_RUN(c, bevel_network_summary(c->context, network, NULL, 0, &length));
    char *text = call_allocate(c, length + 1, 1);
    CALL_RUN(c, bevel_network_summary(c->context, network, text, length + 1, NULL));
    call_add_result(c, c->failed ? NULL : PyUnicode_FromString(text));
}
