#include "extension.h"

/* Refuses what an operator would, for Python code that reads an array itself or keeps it. */
static PyObject *check_array(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 2))
        return NULL;
    call_input(&c, args[0], call_text(&c, args[1], "name"));
    return call_finish(&c);
}

static PyMethodDef array_methods[] = {FAST_METHOD(check_array), {0}};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "bevel._native",
    .m_doc = "The bindings behind the bevel package. Not for direct use.",
    .m_size = -1,
    .m_methods = context_methods,
};

static PyMethodDef *const families[] = {array_methods,
                                        deform_methods,
                                        embedding_methods,
                                        served_methods,
                                        gpu_methods,
                                        io_methods,
                                        jagged_methods,
                                        memory_methods,
                                        model_methods,
                                        quantized_methods,
                                        quantized_conv_methods,
                                        quantized_operators_methods,
                                        quantized_grids_methods,
                                        quantized_images_methods,
                                        quantized_statistics_methods,
                                        random_methods};

PyMODINIT_FUNC PyInit__native(void) {
    if (!borrow_setup() || !contexts_setup())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "version", bevel_version()) != 0 ||
                   !add_generator_type(module)))
        Py_CLEAR(module);
    for (size_t i = 0; module && i < sizeof families / sizeof families[0]; i++)
        if (PyModule_AddFunctions(module, families[i]) != 0)
            Py_CLEAR(module);
    return module;
}
