/* The cheap probes that stand between a torch tensor and a kernel. When one fires,
 * bevel/_tensors.py decides, and words the refusal. */
#include "extension.h"

#include "torch_abi.h"

/* Those of bevel._tensors. */
static PyObject *rules, *recording_probes, *forward_ad_globals, *is_grad_enabled, *is_neg,
    *storage_of, *mark_written;
static PyObject *requires_grad, *level_name;
static descrgetfunc get_property;

bool tensors_setup(void) {
    if (rules)
        return true;
    PyObject *module = PyImport_ImportModule("bevel._tensors");
    PyObject *forward_ad = module ? PyObject_GetAttrString(module, "forward_ad") : NULL;
    if (forward_ad && (forward_ad_globals = PyModule_GetDict(forward_ad)) &&
        (recording_probes = PyObject_GetAttrString(module, "RECORDING_PROBES")) &&
        (is_grad_enabled = PyObject_GetAttrString(module, "is_grad_enabled")) &&
        (is_neg = PyObject_GetAttrString(module, "is_neg")) &&
        (storage_of = PyObject_GetAttrString(module, "storage_of")) &&
        (mark_written = PyObject_GetAttrString(module, "mark_written")) &&
        (requires_grad = PyObject_GetAttrString(module, "requires_grad")) &&
        (level_name = PyUnicode_InternFromString("_current_level")))
        rules = module;
    if (rules)
        get_property = (descrgetfunc)PyType_GetSlot(Py_TYPE(requires_grad), Py_tp_descr_get);
    torch_abi_load();
    return rules != NULL;
}

/* Steals the result of a Python call. -1 if it raised. */
static int truth_of(PyObject *result) {
    const int truth = result == Py_False ? 0 : result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    return truth;
}

bool tensor_fits_its_storage(PyObject *tensor, const bevel_tensor *view) {
    long long bytes, first;
    PyObject *pair = PyObject_CallFunctionObjArgs(storage_of, tensor, NULL);
    const bool fits =
        pair && PyArg_ParseTuple(pair, "LL", &bytes, &first) && view_fits(view, bytes, first);
    Py_XDECREF(pair);
    return fits;
}

bool tensor_is_negated(PyObject *tensor) {
    return truth_of(PyObject_CallFunctionObjArgs(is_neg, tensor, NULL)) != 0;
}

static bool refuse_recording(void) {
    for (Py_ssize_t i = 0, count = PyTuple_Size(recording_probes); i < count; i++) {
        const int fired = truth_of(PyObject_CallNoArgs(PyTuple_GetItem(recording_probes, i)));
        if (fired)
            return fired < 0 || truth_of(PyObject_CallMethod(rules, "refuse_recording", NULL)) < 0;
    }
    return false;
}

void call_meet_torch(call *c) {
    c->met_torch = true;
    c->failed = refuse_recording();
}

void call_watch_derivatives(call *c, PyObject *tensor, const char *name) {
    PyObject *level = PyDict_GetItemWithError(forward_ad_globals, level_name);
    if (!level || PyLong_AsLong(level) >= 0)
        c->failed = truth_of(PyObject_CallMethod(rules, "refuse_tangent", "Os", tensor, name)) < 0;
    int is_tracked = c->failed ? -1 : truth_of(get_property(requires_grad, tensor, NULL));
    if (is_tracked > 0)
        is_tracked = truth_of(PyObject_CallNoArgs(is_grad_enabled));
    c->failed = is_tracked < 0;
    if (is_tracked <= 0)
        return;
    c->tracked = c->tracked ? c->tracked : PyList_New(0);
    PyObject *entry = c->tracked ? Py_BuildValue("sO", name, tensor) : NULL;
    c->failed = !entry || PyList_Append(c->tracked, entry) != 0;
    Py_XDECREF(entry);
}

void call_mark_written(call *c, PyObject *tensor, bool is_result) {
    PyObject *tracked = is_result && c->tracked ? c->tracked : Py_None;
    c->failed = truth_of(PyObject_CallFunctionObjArgs(mark_written, tensor, tracked, NULL)) < 0;
}

void call_settle_gradients(call *c) {
    PyObject *results = PyTuple_New(c->result_count);
    for (int i = 0; i < c->result_count && results; i++)
        PyTuple_SetItem(results, i, Py_NewRef(c->results[i]));
    c->failed =
        truth_of(PyObject_CallMethod(rules, "settle_gradients", "NO", results, c->tracked)) < 0;
}
