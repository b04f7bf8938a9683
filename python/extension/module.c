#include "extension.h"

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "bevel._native",
    .m_doc = "The bindings behind the bevel package. Not for direct use.",
    .m_size = -1,
    .m_methods = binding_methods,
};

STUB("version: str")

PyMODINIT_FUNC PyInit__native(void) {
    if (!borrow_setup() || !contexts_setup())
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddStringConstant(module, "version", bevel_version()) != 0 ||
                   !add_generator_type(module)))
        Py_CLEAR(module);
    return module;
}
