/* The bindings of bevel.random. */
#include "extension.h"

#include <string.h>

/* The base of bevel.random.Generator, so that its offset costs what an attribute does. */
struct generator_object {
    PyObject head;
    bevel_generator *generator;
    bevel_gpu_geometry like;
    int32_t profile;
    bevel_device device; /* of new results */
    bool is_temporary;   /* a graph then repeats its draw, and does not advance it */
};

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

STUB("class GeneratorState:"
     "    seed: int"
     "    offset: int")

bool add_generator_type(PyObject *module) {
    static PyGetSetDef fields[] = {
        {"seed", get_seed, set_seed, "Setting it sets the offset to 0.", NULL},
        {"offset", get_offset, set_offset, "A multiple of 4. Each draw adds to it.", NULL},
        {0}};
    static PyType_Slot slots[] = {
        {Py_tp_new, new_generator}, {Py_tp_dealloc, free_generator}, {Py_tp_getset, fields}, {0}};
    static PyType_Spec spec = {"bevel._native.GeneratorState", sizeof(generator_object), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    generator_type = PyType_FromSpec(&spec);
    return generator_type && PyModule_AddObjectRef(module, "GeneratorState", generator_type) == 0;
}

READER("GeneratorState")
generator_object *call_generator(call *c, PyObject *object, const char *name) {
    if (!PyObject_TypeCheck(object, (PyTypeObject *)generator_type))
        call_fail(c, PyExc_TypeError, "expected a Generator");
    return (generator_object *)object;
}

BINDING("int")
void py_generator_advance(call *c, generator_object *g, PyObject *increment) {
    uint64_t steps, before = 0;
    c->failed = !read_unsigned(increment, "increment", false, &steps) ||
                !succeeded(bevel_generator_advance(NULL, g->generator, steps, &before));
    call_add_value(c, "K", (unsigned long long)before);
}

BINDING("bytearray")
void py_generator_get_state(call *c, generator_object *g) {
    uint8_t state[BEVEL_GENERATOR_STATE_SIZE];
    c->failed = !succeeded(bevel_generator_get_state(NULL, g->generator, state));
    if (!c->failed)
        call_add_result(c, PyByteArray_FromStringAndSize((const char *)state, sizeof state));
}

BINDING("None")
void py_generator_set_state(call *c, generator_object *g, byte_string state) {
    c->failed = !succeeded(
        bevel_generator_set_state(NULL, g->generator, (const uint8_t *)state.data, state.size));
}

/* An empty draw checks the settings. */
BINDING("None")
void py_generator_imitate(call *c, generator_object *g,
                          NAMED("the number of SMs") int32_t multiprocessors,
                          NAMED("the number of threads per SM") int32_t threads, int32_t profile,
                          bevel_device device) {
    bevel_draw draw = bevel_draw_at(0, 0);
    draw.like.multiprocessors = multiprocessors;
    draw.like.threads_per_multiprocessor = threads;
    draw.profile = profile;
    const bevel_tensor nothing = bevel_dense(NULL, BEVEL_UINT8, 1, (const int64_t[]){0});
    CALL_QUERY(c, bevel_random_bernoulli(c->context, &draw, 0, &nothing, NULL));
    if (!c->failed) {
        g->like = draw.like;
        g->profile = profile;
        g->device = device;
    }
}

BINDING("None")
void py_generator_make_temporary(call *c, generator_object *g) { g->is_temporary = true; }

BINDING("tuple[int, int]")
void py_gpu_geometry(call *c, const char *name) {
    bevel_gpu_geometry like = {0};
    c->failed = !succeeded(bevel_gpu_geometry_named(NULL, name, &like));
    call_add_value(c, "ii", like.multiprocessors, like.threads_per_multiprocessor);
}

GROUP("DrawPart")
draw_part group_part(call *c, int64_t start, int64_t total) { return (draw_part){start, total}; }

GROUP("Draw")
placed_draw group_draw(call *c, generator_object *g, OPTIONAL const draw_part *part) {
    placed_draw placed = {bevel_draw_at(0, 0), g->device};
    if (g->is_temporary) {
        placed.draw =
            bevel_draw_at(bevel_generator_seed(g->generator), bevel_generator_offset(g->generator));
        placed.follower = g->generator;
    } else {
        placed.draw.generator = g->generator;
    }
    placed.draw.like = g->like;
    placed.draw.profile = g->profile;
    placed.draw.start = part ? part->start : 0;
    placed.draw.total = part ? part->total : -1;
    return placed;
}

/* Where no array has chosen a GPU, a new result goes to the generator's. The library then refuses
 * an input that is on the host. */
static void place_result(call *c, const placed_draw *from, const PyObject *out) {
    if (!out && !is_on_gpu(c->device) && is_on_gpu(from->device)) {
        c->device = from->device;
        c->kind = KIND_DEVICE;
    }
}

/* A generator's captured draw cannot say where it began, so only a follower asks. */
static bevel_drawn *wanted(const placed_draw *from, bevel_drawn *drawn) {
    return from->follower ? drawn : NULL;
}

static void follow(const placed_draw *from, bevel_drawn drawn) {
    if (from->follower)
        bevel_generator_advance(NULL, from->follower, drawn.increment, NULL);
}

/* Letting go of the GIL and taking it back costs as much as a short draw. */
static bool is_short(const call *c, const bevel_tensor *out) {
    enum { MOST_ELEMENTS = 1024 };
    int64_t count = 1;
    for (int d = 0; d < out->ndim && count <= MOST_ELEMENTS; d++)
        count *= Py_MIN(out->shape[d], MOST_ELEMENTS + 1);
    return count <= MOST_ELEMENTS && !is_on_gpu(c->device);
}

#define CALL_DRAW(c, out, expression)                                                              \
    do {                                                                                           \
        if (is_short(c, out))                                                                      \
            CALL_QUERY(c, expression);                                                             \
        else                                                                                       \
            CALL_RUN(c, expression);                                                               \
    } while (0)

static void expect_out_shape(call *c, const bevel_tensor *out, const bevel_shape *shape) {
    if (c->failed || (out->ndim == shape->ndim &&
                      memcmp(out->shape, shape->sizes, shape->ndim * sizeof *shape->sizes) == 0))
        return;
    PyObject *actual = shape_tuple(out->ndim, out->shape);
    PyObject *wanted = actual ? shape_tuple(shape->ndim, shape->sizes) : NULL;
    c->failed = !wanted;
    call_fail(c, PyExc_ValueError, "out has shape %R, expected %R", actual, wanted);
    Py_XDECREF(actual);
    Py_XDECREF(wanted);
}

/* Without a shape, `out` is taken as it is. Shapes are checked here, since in Python that would
 * take longer than a short draw. */
static const bevel_tensor *draw_output(call *c, const placed_draw *from, PyObject *sizes,
                                       const bevel_dtype *dtype, PyObject *out, bevel_dtype usual) {
    place_result(c, from, out);
    if (!sizes) {
        if (!out)
            call_fail(c, PyExc_TypeError, "shape is needed, unless out is given");
        return call_typed_output(c, dtype, out, 0, NULL, usual);
    }
    const bevel_shape shape = call_shape(c, sizes, "shape");
    for (int d = 0; d < shape.ndim; d++)
        if (shape.sizes[d] < 0)
            call_fail(c, PyExc_ValueError, "shape is %R, expected no negative size", sizes);
    const bevel_tensor *y = call_typed_output(c, dtype, out, shape.ndim, shape.sizes, usual);
    if (out)
        expect_out_shape(c, y, &shape);
    return y;
}

BINDING("Array")
void py_random_uniform(call *c, generator_object *g, OPTIONAL const draw_part *part, double low,
                       double high, OPTIONAL PyObject *shape, OPTIONAL const bevel_dtype *dtype,
                       OPTIONAL PyObject *out) {
    const placed_draw from = group_draw(c, g, part);
    const bevel_tensor *y = draw_output(c, &from, shape, dtype, out, BEVEL_FLOAT32);
    bevel_drawn drawn = {0};
    CALL_DRAW(c, y,
              bevel_random_uniform(c->context, &from.draw, low, high, y, wanted(&from, &drawn)));
    follow(&from, drawn);
}

BINDING("Array")
void py_random_normal(call *c, generator_object *g, OPTIONAL const draw_part *part, double mean,
                      double std, OPTIONAL PyObject *shape, OPTIONAL const bevel_dtype *dtype,
                      OPTIONAL PyObject *out) {
    const placed_draw from = group_draw(c, g, part);
    const bevel_tensor *y = draw_output(c, &from, shape, dtype, out, BEVEL_FLOAT32);
    bevel_drawn drawn = {0};
    CALL_DRAW(c, y,
              bevel_random_normal(c->context, &from.draw, mean, std, y, wanted(&from, &drawn)));
    follow(&from, drawn);
}

BINDING("Array")
void py_random_integers(call *c, generator_object *g, OPTIONAL const draw_part *part,
                        NAMED("low") int64_t lowest, NAMED("high - 1") int64_t highest,
                        OPTIONAL PyObject *shape, OPTIONAL const bevel_dtype *dtype,
                        OPTIONAL PyObject *out) {
    const placed_draw from = group_draw(c, g, part);
    const bevel_tensor *y = draw_output(c, &from, shape, dtype, out, BEVEL_INT64);
    bevel_drawn drawn = {0};
    CALL_DRAW(
        c, y,
        bevel_random_integers(c->context, &from.draw, lowest, highest, y, wanted(&from, &drawn)));
    follow(&from, drawn);
}

/* `p` is a float, or an array with one for each element. */
BINDING("Array")
void py_random_bernoulli(call *c, generator_object *g, OPTIONAL const draw_part *part, PyObject *p,
                         OPTIONAL PyObject *shape, OPTIONAL const bevel_dtype *dtype,
                         OPTIONAL PyObject *out) {
    const bevel_tensor *each = PyFloat_Check(p) ? NULL : call_input(c, p, "p");
    const double for_all = each ? 0 : call_double(c, p, "p");
    const placed_draw from = group_draw(c, g, part);
    const bevel_tensor *y = draw_output(c, &from, shape, dtype, out, BEVEL_FLOAT32);
    bevel_drawn drawn = {0};
    CALL_DRAW(
        c, y,
        each ? bevel_random_bernoulli_each(c->context, &from.draw, each, y, wanted(&from, &drawn))
             : bevel_random_bernoulli(c->context, &from.draw, for_all, y, wanted(&from, &drawn)));
    follow(&from, drawn);
}

/* With a `mask` of False, the draw's seed and offset come in the mask's place. */
BINDING("tuple[Array, Array]")
void py_dropout(call *c, placed_draw *draw, int32_t width, const bevel_tensor *x, double p,
                OPTIONAL PyObject *out, OPTIONAL PyObject *mask) {
    draw->draw.dropout_width = width;
    place_result(c, draw, out);
    const bevel_tensor *y = call_output(c, out, x->ndim, x->shape, x->dtype);
    const bevel_tensor *kept =
        mask == Py_False ? NULL : call_output(c, mask, x->ndim, x->shape, BEVEL_BOOL);
    bevel_drawn drawn = {0};
    CALL_DRAW(c, y,
              bevel_dropout(c->context, &draw->draw, x, p, y, kept,
                            kept ? wanted(draw, &drawn) : &drawn));
    follow(draw, drawn);
    if (!kept)
        call_add_value(c, "KK", (unsigned long long)drawn.seed, (unsigned long long)drawn.offset);
}

/* Takes the `mask`, or a `draw` to make it again, whose generator does not advance. */
BINDING("Array")
void py_dropout_backward(call *c, const bevel_tensor *grad_out, double p,
                         OPTIONAL const bevel_tensor *mask, OPTIONAL const placed_draw *draw,
                         OPTIONAL const int32_t *width, OPTIONAL PyObject *out) {
    bevel_draw again = draw ? draw->draw : bevel_draw_at(0, 0);
    again.dropout_width = width ? *width : 1;
    again.seed = bevel_generator_seed(again.generator);
    again.offset = bevel_generator_offset(again.generator);
    again.generator = NULL;
    const bevel_tensor *y = call_output(c, out, grad_out->ndim, grad_out->shape, grad_out->dtype);
    CALL_RUN(c, bevel_dropout_backward(c->context, draw ? &again : NULL, grad_out, mask, p, y));
}
