/* Reads a finished network back. */
#include "extension.h"

static bevel_status status_of(const call *c) { return c->failed ? BEVEL_ERROR_VALUE : BEVEL_OK; }

static PyObject *tuple_of_names(const char *const *names, int64_t count) {
    PyObject *tuple = PyTuple_New(count);
    for (int64_t i = 0; tuple && i < count; i++) {
        PyObject *name = PyUnicode_FromString(names[i]);
        if (!name || PyTuple_SetItem(tuple, i, name) != 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static PyObject *value_of(const bevel_attribute *attribute) {
    if (attribute->type == BEVEL_ATTRIBUTE_TEXT)
        return PyUnicode_FromString(attribute->values);
    PyObject *list = PyList_New(attribute->count);
    for (int64_t i = 0; list && i < attribute->count; i++) {
        PyObject *number = attribute->type == BEVEL_ATTRIBUTE_INTS
                               ? PyLong_FromLongLong(((const int64_t *)attribute->values)[i])
                               : PyFloat_FromDouble(((const float *)attribute->values)[i]);
        if (!number || PyList_SetItem(list, i, number) != 0)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *attributes_of(const bevel_node *node) {
    PyObject *dict = PyDict_New();
    for (int64_t i = 0; dict && i < node->attribute_count; i++) {
        PyObject *value = value_of(&node->attributes[i]);
        if (!value || PyDict_SetItemString(dict, node->attributes[i].name, value) != 0)
            Py_CLEAR(dict);
        Py_XDECREF(value);
    }
    return dict;
}

static bevel_status append_constant(void *user, const bevel_named_tensor *constant) {
    call *c = user;
    const bevel_tensor *from = &constant->tensor;
    const bevel_tensor *to = call_output(c, NULL, from->ndim, from->shape, from->dtype);
    CALL_RUN(c, bevel_copy(c->context, from, to));
    if (!c->failed)
        call_append(c, "sN", constant->name, c->results[--c->result_count]);
    return status_of(c);
}

static bevel_status append_node(void *user, const bevel_node *node) {
    call *c = user;
    call_append(c, "ssNNN", node->kind, node->name ? node->name : "",
                tuple_of_names(node->inputs, node->input_count),
                tuple_of_names(node->outputs, node->output_count), attributes_of(node));
    return status_of(c);
}

/* Each constant as (name, array), and then each node as (kind, name, inputs, outputs, attributes).
 */
BINDING("list[tuple[Any, ...]]")
void py_network_contents(call *c, const bevel_network *network) {
    call_add_value(c, "[]");
    if (!call_ready(c))
        return;
    const bevel_status status =
        bevel_network_visit(c->context, network, append_constant, append_node, c);
    if (!c->failed) /* or a visitor has raised already */
        call_check(c, status);
}
