/* Lets bevel/torch/_served.py register the kernels and read their counts. */
#include "served.h"

#include <string.h>

#include "torch_abi.h"

static served_operator *const operators[] = {
    &int_nbit_split_embedding_codegen_lookup_function_operator,
    &bounds_check_indices_operator,
    &FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf_operator,
    &asynchronous_complete_cumsum_operator,
    &segment_sum_csr_operator,
    &offsets_range_operator,
    &permute_1D_sparse_data_operator,
    &permute_2D_sparse_data_operator,
    &permute_2D_sparse_data_input1D_operator,
    &block_bucketize_sparse_features_operator,
    &block_bucketize_sparse_features_inference_operator,
    &jagged_to_padded_dense_forward_operator,
    &jagged_to_padded_dense_backward_operator,
    &dense_to_jagged_forward_operator,
    &permute_pooled_embs_operator,
    &permute_pooled_embs_split_operator,
    &permute_pooled_embs_auto_grad_operator,
    &permute_pooled_embs_auto_grad_split_operator,
    &permute_multi_embedding_operator,
    &permute_multi_embedding_function_operator,
    &bag_for_backward_operator,
    &bag_forward_only_operator,
    &bag_of_8_bits_operator,
    &bag_of_4_bits_operator,
    &bag_of_2_bits_operator,
};
enum { OPERATOR_COUNT = sizeof operators / sizeof operators[0] };

static const char capsule_name[] = "bevel.registration";

static PyObject *served_operators(PyObject *module, PyObject *unused) {
    PyObject *kinds = PyDict_New();
    for (int i = 0; i < OPERATOR_COUNT && kinds && torch_abi_load(); i++) {
        PyObject *pair = Py_BuildValue("(ss)", operators[i]->arguments, operators[i]->results);
        if (!pair || PyDict_SetItemString(kinds, operators[i]->full_name, pair) != 0)
            Py_CLEAR(kinds);
        Py_XDECREF(pair);
    }
    if (PyErr_Occurred())
        Py_CLEAR(kinds);
    return kinds;
}

static served_operator *find_operator(const char *name) {
    for (int i = 0; i < OPERATOR_COUNT && torch_abi_load(); i++)
        if (strcmp(operators[i]->full_name, name) == 0)
            return operators[i];
    PyErr_Format(PyExc_ValueError, "there is no kernel for %.100s", name);
    return NULL;
}

static PyObject *served_register(PyObject *module, PyObject *args) {
    const char *space, *name;
    if (!PyArg_ParseTuple(args, "ss:served_register", &space, &name))
        return NULL;
    const served_operator *op = find_operator(name);
    if (!op)
        return NULL;
    void *registration = request_register(op, space);
    if (!registration)
        return PyErr_Format(PyExc_RuntimeError, "%s", torch_api.last_error());
    PyObject *capsule = PyCapsule_New(registration, capsule_name, NULL);
    if (!capsule)
        request_unregister(registration);
    return capsule;
}

static PyObject *served_unregister(PyObject *module, PyObject *capsule) {
    void *registration = PyCapsule_GetPointer(capsule, capsule_name);
    if (!registration || PyCapsule_SetName(capsule, NULL) != 0) /* so that it goes only once */
        return NULL;
    request_unregister(registration);
    Py_RETURN_NONE;
}

static PyObject *served_switch(PyObject *module, PyObject *on) {
    request_switch(on == Py_True);
    Py_RETURN_NONE;
}

static PyObject *served_take_counts(PyObject *module, PyObject *args) {
    const char *name;
    served_operator *op =
        PyArg_ParseTuple(args, "s:served_take_counts", &name) ? find_operator(name) : NULL;
    return op ? Py_BuildValue("(LL)", (long long)atomic_exchange(&op->served, 0),
                              (long long)atomic_exchange(&op->fell_back, 0))
              : NULL;
}

PyMethodDef served_methods[] = {
    {"served_operators", served_operators, METH_NOARGS, NULL},
    {"served_register", served_register, METH_VARARGS, NULL},
    {"served_unregister", served_unregister, METH_O, NULL},
    {"served_switch", served_switch, METH_O, NULL},
    {"served_take_counts", served_take_counts, METH_VARARGS, NULL},
    {0},
};
