/* The tensors of a trial: their values, their layouts, and what a call did to their memory. */
#include <float.h>
#include <inttypes.h>

#include "trial.h"

enum { MOST_ELEMENTS = 1 << 18 };

typedef struct operand {
    struct operand *older;
    int role;
    bevel_dtype type;
    bevel_shape shape;
    int64_t count, strides[BEVEL_MAX_DIMS]; /* in elements */
    /* Its block, and what that should hold. An output that lies over an input has the input's. */
    char *memory, *expected;
    int64_t bytes, first;
    bool shared;
} operand;

/* Steps through a shape in C order, and gives how far that moves along `strides`. */
static int64_t advance(const bevel_shape *shape, const int64_t *strides, int64_t *index) {
    int64_t step = 0;
    for (int d = shape->ndim - 1; d >= 0; d--) {
        if (++index[d] < shape->sizes[d])
            return step + strides[d];
        step -= strides[d] * (shape->sizes[d] - 1);
        index[d] = 0;
    }
    return step;
}

/* ---- Values ---- */

static bool is_float(bevel_dtype type) {
    return type.code == BEVEL_CODE_FLOAT || type.code == BEVEL_CODE_BFLOAT;
}

static uint64_t float_bits(bevel_dtype type, double value) {
    const float single = (float)value;
    uint64_t bits = 0;
    if (type.bits == 64) {
        memcpy(&bits, &value, sizeof value);
        return bits;
    }
    memcpy(&bits, &single, sizeof single);
    if (type.bits == 32 || type.code == BEVEL_CODE_BFLOAT)
        return bits >> (32 - type.bits);
    const int64_t magnitude = (int64_t)((bits & INT32_MAX) >> 13) - ((127 - 15) << 10);
    return (bits >> 31 << 15) | (isnan(value) ? 0x7e00 : bv_clamp(magnitude, 0, 0x7c00));
}

static uint64_t odd_bits(bevel_dtype type, uint64_t word, uint64_t usual) {
    static const double odd[] = {NAN,  INFINITY, -INFINITY, FLT_MAX, -FLT_MAX, 1e-40,
                                 3e9F, -3e9F,    0,         -0.0,    -1,       65504};
    if (is_float(type))
        return float_bits(type, odd[word % BV_COUNT(odd)]);
    const uint64_t sign = UINT64_C(1) << (type.bits - 1);
    const uint64_t choices[] = {usual + 1, usual - 1, 0, -1, -2, 1000, sign, sign - 1, sign / 2};
    return type.code == BEVEL_CODE_BOOL ? word % 2 : choices[word % BV_COUNT(choices)];
}

static uint64_t usual_bits(bevel_dtype type, const contents *c, uint64_t word) {
    if (is_float(type))
        return float_bits(type, c->low + (c->high - c->low) * (double)(word >> 54) / 1023);
    if (type.code == BEVEL_CODE_BOOL)
        return word % 2;
    return (int64_t)c->low + word % (uint64_t)bv_max((int64_t)(c->high - c->low) + 1, 1);
}

/* One value in `odd_spacing` is odd. All repeat along `repeating`, if that is a dimension. */
static void fill(trial *t, const operand *o, contents c, int64_t listed, int64_t odd_spacing,
                 int64_t repeating) {
    const uint64_t seed = between(t, 0, 255) << 32;
    const int64_t size = o->type.bits / 8, odd = between(t, 0, odd_spacing - 1);
    int64_t index[BEVEL_MAX_DIMS] = {0}, inner = 1;
    for (int64_t d = repeating + 1; d < o->shape.ndim && o->count > 0; d++)
        inner *= o->shape.sizes[d];
    for (int64_t i = 0, at = o->first; i < o->count && !(o->role & WRITTEN); i++) {
        const int64_t number = repeating < o->shape.ndim ? i - index[repeating] * inner : i;
        uint64_t state = seed + number;
        const uint64_t word = next_word(&state);
        uint64_t bits = c.values && number < listed && o->type.code != BEVEL_CODE_BOOL
                            ? (uint64_t)c.values[number]
                            : usual_bits(o->type, &c, word);
        if (odd_spacing > 0 && number % odd_spacing == odd)
            bits = odd_bits(o->type, word, bits);
        for (int64_t byte = 0; byte < size; byte++)
            o->memory[at + byte] = (char)(bits >> 8 * byte);
        at += size * advance(&o->shape, o->strides, index);
    }
}

/* ---- Layouts ---- */

/* Sets the strides and the first element's place, and gives the number of bytes spanned. */
static int64_t lay_out(operand *o, uint64_t *dice, bool plain, int64_t repeating) {
    const int ndim = o->shape.ndim;
    const int kind = plain || o->role & DENSE ? 0 : (int)(next_word(dice) % 8);
    const bool channels_last = kind == 3 || kind == 4, shuffled = kind >= 6;
    const bool ragged = kind == 5 || kind == 7;
    const int movable = o->role & WHOLE_ROWS ? ndim - 1 : ndim;
    int order[BEVEL_MAX_DIMS] = {0};
    for (int d = 0; d < ndim; d++)
        order[d] = !channels_last || d == 0 || d >= movable ? d : d == movable - 1 ? 1 : d + 1;
    for (int d = movable - 1; d > 0 && shuffled; d--) {
        const int other = (int)(next_word(dice) % (d + 1)), moved = order[d];
        order[d] = order[other];
        order[other] = moved;
    }
    int64_t reach = 1;
    o->first = 0;
    for (int place = ndim - 1; place >= 0; place--) {
        const int d = order[place];
        const uint64_t word = ragged && d < movable ? next_word(dice) : 0;
        const int64_t stride = d == repeating && !plain ? 0 : reach + (word % 3 == 1);
        const int64_t steps = o->count > 0 ? o->shape.sizes[d] - 1 : 0;
        o->strides[d] = word % 4 == 1 ? -stride : stride;
        o->first += word % 4 == 1 ? stride * steps * (o->type.bits / 8) : 0;
        reach += stride * steps;
    }
    return o->count > 0 ? reach * (o->type.bits / 8) : 0;
}

static operand *input_to_cover(const trial *t, uint64_t *dice, int64_t bytes) {
    for (operand *o = t->newest; o; o = o->older)
        if (!(o->role & (WRITTEN | CHANGED)) && !o->shared && o->bytes >= bytes &&
            next_word(dice) % 4 == 0)
            return o;
    return NULL;
}

static void place(trial *t, operand *o, uint64_t *dice, int64_t span) {
    const bool free_to_move = !t->plain && !(o->role & DENSE);
    operand *host = free_to_move && o->role & WRITTEN ? input_to_cover(t, dice, span) : NULL;
    if (host) {
        o->shared = host->shared = true;
        o->memory = host->memory;
        o->expected = host->expected;
        o->bytes = host->bytes;
        o->first += next_word(dice) % 2 ? 0 : (int64_t)(next_word(dice) % (o->bytes - span + 1));
        return;
    }
    const int64_t skipped = free_to_move && next_word(dice) % 6 == 0 ? 1 + next_word(dice) % 8 : 0;
    o->first += skipped;
    o->bytes = skipped + span;
    o->memory = memset(keep(t, NULL, o->bytes), t->plain ? 0x11 : 0xfe, o->bytes);
    o->expected = keep(t, NULL, o->bytes);
}

/* ---- Spoiling ---- */

/* Into another tensor, which its memory then fits. */
static void spoil_form(trial *t, operand *o) {
    bevel_shape *s = &o->shape;
    int64_t *size = &s->sizes[between(t, 0, s->ndim - 1)];
    switch (between(t, 0, 3)) {
    case 0:
        *size = ONE_OF(t, bv_min(*size, INT32_MAX) + 1, bv_max(*size - 1, 0), 0, 1);
        break;
    case 1:
        s->ndim = (int32_t)between(t, 0, s->ndim);
        break;
    case 2:
        for (const int64_t ndim = one_in(t, 4) ? BEVEL_MAX_DIMS : s->ndim + 1;
             s->ndim < bv_min(ndim, BEVEL_MAX_DIMS);)
            s->sizes[s->ndim++] = 1;
        break;
    default:
        o->type = any_type(t);
    }
}

/* Into one that the library can tell is none, or that stays within its memory. */
static const bevel_tensor *spoil_description(trial *t, bevel_tensor *view) {
    int64_t *strides = keep(t, NULL, view->ndim * sizeof *strides);
    switch (between(t, 0, 7)) {
    case 0:
        view->data = NULL;
        break;
    case 1:
        view->shape = NULL;
        break;
    case 2:
        view->ndim = (int32_t)ONE_OF(t, -1, BEVEL_MAX_DIMS + 1, INT32_MAX);
        break;
    case 3:
        if (view->ndim > 0)
            ((int64_t *)view->shape)[view->ndim - 1] = ONE_OF(t, -1, INT64_MIN, INT64_MAX);
        break;
    case 4:
        for (int64_t d = 0, stride = ONE_OF(t, 0, 0, INT64_MAX, INT64_MIN); d < view->ndim; d++)
            strides[d] = stride;
        view->strides = strides;
        break;
    case 5:
        view->dtype = (bevel_dtype){between(t, 0, 255), ONE_OF(t, 0, 4, 128), between(t, 0, 2)};
        break;
    case 6:
        view->device.type = (int32_t)ONE_OF(t, 0, -1, 99); /* none that would load a driver */
        break;
    default:
        t->omitted = true;
        return NULL;
    }
    return view;
}

/* ---- Making ---- */

static void trace(const operand *o) {
    fprintf(stderr, "  role %d, type %d:%d, at %p + %" PRId64 ", size:stride", o->role,
            o->type.code, o->type.bits, (void *)o->memory, o->first);
    for (int d = 0; d < o->shape.ndim; d++)
        fprintf(stderr, " %" PRId64 ":%" PRId64, o->shape.sizes[d], o->strides[d]);
    fputc('\n', stderr);
}

const bevel_tensor *tensor(trial *t, int role, bevel_dtype type, bevel_shape shape, contents c) {
    enum { NOTHING, VALUES, FORM, DESCRIPTION };
    const int64_t spoiled =
        spoils(t) ? ONE_OF(t, VALUES, VALUES, FORM, FORM, DESCRIPTION) : NOTHING;
    operand *o = keep(t, &(operand){t->newest, role, type, shape, .count = 0}, sizeof *o);
    if (spoiled == FORM)
        spoil_form(t, o);
    for (int d = 0; (o->count = elements_of(o->shape)) > MOST_ELEMENTS; d++) {
        o->shape.sizes[d] = 1;
        t->outcome.spoiled = true;
    }
    const int ndim = o->shape.ndim;
    const bool repeats = role == READ && !c.values && one_in(t, 12);
    const int64_t repeating = repeats ? between(t, 0, ndim - 1) : BEVEL_MAX_DIMS;
    uint64_t dice = between(t, 0, 65535);
    place(t, o, &dice, lay_out(o, &dice, t->plain, repeating));
    fill(t, o, c, elements_of(shape), spoiled == VALUES ? ONE_OF(t, o->count, 7, 1) : 0, repeating);
    memcpy(o->expected, o->memory, o->bytes);
    t->newest = o;
    if (t->traces)
        trace(o);

    bevel_tensor view = bevel_dense(o->memory + o->first, o->type, ndim,
                                    keep(t, o->shape.sizes, ndim * sizeof(int64_t)));
    if (!t->plain)
        view.strides = keep(t, o->strides, ndim * sizeof(int64_t));
    if (next_word(&dice) % 2) {
        view.data = o->memory;
        view.byte_offset = o->first;
    }
    bevel_tensor *kept = keep(t, &view, sizeof view);
    return spoiled == DESCRIPTION ? spoil_description(t, kept) : kept;
}

const bevel_tensor *input(trial *t, bevel_dtype type, bevel_shape shape, double low, double high) {
    return tensor(t, READ, type, shape, (contents){low, high, NULL});
}

const bevel_tensor *codes(trial *t, bevel_dtype type, bevel_shape shape) {
    const double high = (double)ONE_OF(t, 255, 255, 40, 2);
    return input(t, type, shape, type.code == BEVEL_CODE_INT ? -high / 2 : 0,
                 type.code == BEVEL_CODE_INT ? high / 2 : high);
}

const bevel_tensor *floats(trial *t, bevel_shape shape) {
    return input(t, float_type(t), shape, -4, 4);
}

const bevel_tensor *indices(trial *t, bevel_shape shape, const int64_t *values) {
    return tensor(t, READ, index_type(t), shape, (contents){.values = values});
}

const bevel_tensor *output(trial *t, bevel_dtype type, bevel_shape shape) {
    return tensor(t, WRITTEN, type, shape, (contents){0});
}

/* ---- Checking ---- */

/* Takes the elements as they now are, and gives a digest of them in which all NaNs are one. */
static uint64_t take_elements(const operand *o) {
    const int64_t size = o->type.bits / 8;
    const uint64_t infinity = is_float(o->type) ? float_bits(o->type, INFINITY) : UINT64_MAX;
    const uint64_t magnitude = UINT64_MAX >> (65 - o->type.bits);
    int64_t index[BEVEL_MAX_DIMS] = {0};
    uint64_t digest = 0;
    for (int64_t i = 0, at = o->first; i < o->count; i++) {
        uint64_t bits = 0;
        for (int64_t byte = 0; byte < size; byte++)
            bits |= (uint64_t)(uint8_t)(o->expected[at + byte] = o->memory[at + byte]) << 8 * byte;
        uint64_t state = digest ^ ((bits & magnitude) > infinity ? magnitude : bits);
        digest = next_word(&state);
        at += size * advance(&o->shape, o->strides, index);
    }
    return digest;
}

void settle_tensors(trial *t, bevel_status status) {
    const bool ended_late = status == BEVEL_ERROR_MEMORY || status == t->late;
    for (operand *o = t->newest; o; o = o->older) {
        if (status == BEVEL_OK && o->role & (WRITTEN | CHANGED)) {
            const uint64_t digest = take_elements(o);
            note(t, t->omitted ? 0 : (int64_t)digest);
            if (t->traces)
                fprintf(stderr, "  result %016" PRIx64 " at %p\n", digest, (void *)o->memory);
        } else if (ended_late && o->role & WRITTEN) {
            take_elements(o);
        }
    }
    for (operand *o = t->newest; o; o = o->older) {
        const bool only_what_may_change_did = memcmp(o->memory, o->expected, o->bytes) == 0;
        if (!only_what_may_change_did)
            fprintf(stderr, "a stray write with status %d: %s\n", status,
                    bevel_context_message(t->context));
        PROMISE(only_what_may_change_did);
    }
}
