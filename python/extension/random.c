/* The bindings of bevel.random. _native/random.pyi names their arguments. */
#include "extension.h"

/* The base of bevel.random.Generator, so that its offset costs what an attribute does. */
typedef struct generator_object {
    PyObject head;
    bevel_generator *generator;
    bevel_gpu_geometry like;
    int32_t profile;
    bevel_device device; /* of new results */
} generator_object;

static PyObject *generator_type;

static bevel_generator *generator_of(PyObject *self) {
    return ((generator_object *)self)->generator;
}

static bool succeeded(bevel_status status) {
    if (status != BEVEL_OK)
        raise_status(status, NULL);
    return status == BEVEL_OK;
}

/* Takes 0 to 2^64 - 1, and if `wraps`, negative numbers from -2^63 too. */
static bool read_unsigned(PyObject *object, const char *name, bool wraps, uint64_t *value) {
    PyObject *integer = object ? PyNumber_Index(object) : NULL;
    if (!integer) {
        PyErr_Clear();
        PyErr_Format(PyExc_TypeError, "%s is %.100R, expected an integer", name,
                     object ? object : Py_None);
        return false;
    }
    int overflow;
    const long long as_signed = PyLong_AsLongLongAndOverflow(integer, &overflow);
    *value = overflow > 0 ? PyLong_AsUnsignedLongLong(integer) : (uint64_t)as_signed;
    Py_DECREF(integer);
    if (overflow ? overflow > 0 && !PyErr_Occurred() : as_signed >= 0 || wraps)
        return true;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "%s is %.100R, expected %s to 2**64 - 1", name, object,
                 wraps ? "-2**63" : "0");
    return false;
}

static PyObject *new_generator(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    generator_object *self = (generator_object *)PyType_GenericNew(type, NULL, NULL);
    bevel_context *context = self ? thread_context(false) : NULL;
    if (context && bevel_generator_create(context, 0, &self->generator) == BEVEL_OK) {
        self->device.type = BEVEL_DEVICE_CPU;
        return &self->head;
    }
    Py_XDECREF((PyObject *)self);
    return context ? PyErr_NoMemory() : NULL;
}

static void free_generator(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    bevel_generator_destroy(generator_of(self));
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

static PyObject *get_seed(PyObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(bevel_generator_seed(generator_of(self)));
}

static int set_seed(PyObject *self, PyObject *value, void *unused) {
    uint64_t seed;
    if (!read_unsigned(value, "seed", true, &seed))
        return -1;
    bevel_generator_set_seed(generator_of(self), seed);
    return 0;
}

static PyObject *get_offset(PyObject *self, void *unused) {
    return PyLong_FromUnsignedLongLong(bevel_generator_offset(generator_of(self)));
}

static int set_offset(PyObject *self, PyObject *value, void *unused) {
    uint64_t offset;
    const bool done = read_unsigned(value, "offset", false, &offset) &&
                      succeeded(bevel_generator_set_offset(NULL, generator_of(self), offset));
    return done ? 0 : -1;
}

static PyObject *advance(PyObject *self, PyObject *value) {
    uint64_t increment, before;
    const bool done =
        read_unsigned(value, "increment", false, &increment) &&
        succeeded(bevel_generator_advance(NULL, generator_of(self), increment, &before));
    return done ? PyLong_FromUnsignedLongLong(before) : NULL;
}

static PyObject *get_state(PyObject *self, PyObject *unused) {
    uint8_t state[BEVEL_GENERATOR_STATE_SIZE];
    if (!succeeded(bevel_generator_get_state(NULL, generator_of(self), state)))
        return NULL;
    return PyByteArray_FromStringAndSize((const char *)state, sizeof state);
}

static PyObject *set_state(PyObject *self, PyObject *bytes) {
    char *state;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(bytes, &state, &size) != 0 ||
        !succeeded(bevel_generator_set_state(NULL, generator_of(self), (uint8_t *)state, size)))
        return NULL;
    Py_RETURN_NONE;
}

/* An empty draw checks the settings. */
static PyObject *imitate(PyObject *self, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 4))
        return NULL;
    bevel_draw draw = bevel_draw_at(0, 0);
    draw.like.multiprocessors = call_int32(&c, args[0], "the number of SMs");
    draw.like.threads_per_multiprocessor = call_int32(&c, args[1], "the number of threads per SM");
    draw.profile = call_int32(&c, args[2], "profile");
    const bevel_device device = call_device(&c, args[3]);
    const bevel_tensor nothing = bevel_dense(NULL, BEVEL_UINT8, 1, (const int64_t[]){0});
    CALL_QUERY(&c, bevel_random_bernoulli(c.context, &draw, 0, &nothing, NULL));
    if (!c.failed) {
        ((generator_object *)self)->like = draw.like;
        ((generator_object *)self)->profile = draw.profile;
        ((generator_object *)self)->device = device;
    }
    return call_finish(&c);
}

static PyObject *gpu_geometry(PyObject *module, PyObject *args) {
    const char *name;
    bevel_gpu_geometry like;
    if (!PyArg_ParseTuple(args, "s", &name) ||
        !succeeded(bevel_gpu_geometry_named(NULL, name, &like)))
        return NULL;
    return Py_BuildValue("ii", like.multiprocessors, like.threads_per_multiprocessor);
}

/* From a generator, and a part that is None or (start, total). */
static bevel_draw read_draw(call *c, PyObject *const args[2]) {
    bevel_draw draw = bevel_draw_at(0, 0);
    if (!c->failed && !PyObject_TypeCheck(args[0], (PyTypeObject *)generator_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a Generator");
        c->failed = true;
    }
    long long start = 0, total = -1;
    c->failed =
        c->failed || (args[1] != Py_None && !PyArg_ParseTuple(args[1], "LL", &start, &total));
    if (c->failed)
        return draw;
    const generator_object *self = (generator_object *)args[0];
    draw.generator = self->generator;
    draw.like = self->like;
    draw.profile = self->profile;
    draw.start = start;
    draw.total = total;
    return draw;
}

/* Where no array has chosen a GPU, a new result goes to the generator's. The library then refuses
 * an input that is on the host. */
static void place_result(call *c, PyObject *generator, PyObject *out) {
    if (c->failed || out != Py_None || is_on_gpu(c->device))
        return;
    const bevel_device device = ((generator_object *)generator)->device;
    if (is_on_gpu(device)) {
        c->device = device;
        c->kind = KIND_DEVICE;
    }
}

/* From a generator, a part, a shape, a type and `out`. A shape of None takes `out` as it is. */
static const bevel_tensor *read_output(call *c, PyObject *const args[5], bevel_dtype usual) {
    int64_t shape[BEVEL_MAX_DIMS];
    const int ndim = args[2] == Py_None ? 0 : call_integers(c, args[2], "shape", shape);
    place_result(c, args[0], args[4]);
    return call_typed_output(c, args[3], args[4], ndim, shape, usual);
}

typedef bevel_status affine_function(bevel_context *context, const bevel_draw *draw, double first,
                                     double second, const bevel_tensor *out, bevel_drawn *drawn);

static PyObject *draw_affine(affine_function *function, const char *first_name,
                             const char *second_name, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_draw draw = read_draw(&c, args);
    const double first = call_double(&c, args[5], first_name);
    const double second = call_double(&c, args[6], second_name);
    const bevel_tensor *out = read_output(&c, args, BEVEL_FLOAT32);
    CALL_RUN(&c, function(c.context, &draw, first, second, out, NULL));
    return call_finish(&c);
}

static PyObject *random_uniform(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return draw_affine(bevel_random_uniform, "low", "high", args, count);
}

static PyObject *random_normal(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    return draw_affine(bevel_random_normal, "mean", "std", args, count);
}

static PyObject *random_integers(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_draw draw = read_draw(&c, args);
    const int64_t lowest = call_int64(&c, args[5], "low");
    const int64_t highest = call_int64(&c, args[6], "high - 1");
    const bevel_tensor *out = read_output(&c, args, BEVEL_INT64);
    CALL_RUN(&c, bevel_random_integers(c.context, &draw, lowest, highest, out, NULL));
    return call_finish(&c);
}

static PyObject *random_bernoulli(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 6))
        return NULL;
    const bevel_draw draw = read_draw(&c, args);
    const bevel_tensor *each = PyFloat_Check(args[5]) ? NULL : call_input(&c, args[5], "p");
    const double p = each ? 0 : call_double(&c, args[5], "p");
    const bevel_tensor *out = read_output(&c, args, BEVEL_FLOAT32);
    CALL_RUN(&c, each ? bevel_random_bernoulli_each(c.context, &draw, each, out, NULL)
                      : bevel_random_bernoulli(c.context, &draw, p, out, NULL));
    return call_finish(&c);
}

static PyObject *dropout(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    bevel_draw draw = read_draw(&c, args);
    draw.dropout_width = call_int32(&c, args[2], "width");
    const bevel_tensor *x = call_input(&c, args[3], "x");
    const double p = call_double(&c, args[4], "p");
    place_result(&c, args[0], args[5]);
    const bevel_tensor *out = call_output(&c, args[5], x->ndim, x->shape, x->dtype);
    const bevel_tensor *mask =
        args[6] == Py_False ? NULL : call_output(&c, args[6], x->ndim, x->shape, BEVEL_BOOL);
    bevel_drawn drawn = {0};
    CALL_RUN(&c, bevel_dropout(c.context, &draw, x, p, out, mask, &drawn));
    if (!mask && !c.failed)
        call_add_result(&c, Py_BuildValue("KK", (unsigned long long)drawn.seed,
                                          (unsigned long long)drawn.offset));
    return call_finish(&c);
}

/* The generator only stands for its state here, and does not advance. */
static PyObject *dropout_backward(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    call c;
    if (!call_begin(&c, count, 7))
        return NULL;
    const bevel_tensor *grad_out = call_input(&c, args[3], "grad_out");
    const double p = call_double(&c, args[4], "p");
    const bevel_tensor *mask = call_optional_input(&c, args[6], "mask");
    bevel_draw draw = mask ? bevel_draw_at(0, 0) : read_draw(&c, args);
    draw.dropout_width = call_int32(&c, args[2], "width");
    draw.seed = bevel_generator_seed(draw.generator);
    draw.offset = bevel_generator_offset(draw.generator);
    draw.generator = NULL;
    const bevel_tensor *out =
        call_output(&c, args[5], grad_out->ndim, grad_out->shape, grad_out->dtype);
    CALL_RUN(&c, bevel_dropout_backward(c.context, mask ? NULL : &draw, grad_out, mask, p, out));
    return call_finish(&c);
}

bool add_generator_type(PyObject *module) {
    static PyGetSetDef fields[] = {
        {"seed", get_seed, set_seed, "Setting it sets the offset to 0.", NULL},
        {"offset", get_offset, set_offset, "A multiple of 4. Each draw adds to it.", NULL},
        {0}};
    static PyMethodDef methods[] = {
        {"advance", advance, METH_O, "Add to the offset atomically, and return what it was."},
        {"_get_state", get_state, METH_NOARGS, NULL},
        {"_set_state", set_state, METH_O, NULL},
        {"_imitate", (PyCFunction)(void (*)(void))imitate, METH_FASTCALL, NULL},
        {0}};
    static PyType_Slot slots[] = {{Py_tp_new, new_generator},
                                  {Py_tp_dealloc, free_generator},
                                  {Py_tp_getset, fields},
                                  {Py_tp_methods, methods},
                                  {0}};
    static PyType_Spec spec = {"bevel._native.GeneratorState", sizeof(generator_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    generator_type = PyType_FromSpec(&spec);
    return generator_type && PyModule_AddObjectRef(module, "GeneratorState", generator_type) == 0;
}

PyMethodDef random_methods[] = {
    {"gpu_geometry", gpu_geometry, METH_VARARGS, NULL},

    FAST_METHOD(random_uniform),
    FAST_METHOD(random_normal),
    FAST_METHOD(random_integers),
    FAST_METHOD(random_bernoulli),
    FAST_METHOD(dropout),
    FAST_METHOD(dropout_backward),
    {0},
};
