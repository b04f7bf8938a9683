/* What outputs should hold, and whether they do. */
#include <inttypes.h>

#include "operand.h"

static operand *operand_of(const trial *t, const bevel_tensor *view) {
    operand *o = t->operands;
    while (o && o->view != view)
        o = o->older;
    return o;
}

const bevel_tensor *inexact(trial *t, const bevel_tensor *out, double roundings) {
    operand *o = operand_of(t, out);
    if (o)
        o->roundings = o->type.bits == 16 && isfinite(roundings) ? fmin(roundings, 2) : roundings;
    t->varies_by_tier = true;
    t->has_tolerance |= roundings > 0;
    return out;
}

/* ---- Oracles ---- */

bool defines(const trial *t) { return t->setting.defines && is_sound(t); }

const double *values_of(trial *t, const bevel_tensor *given) {
    const operand *o = operand_of(t, given);
    if (!o)
        return NULL;
    double *values = keep(t, NULL, o->count * sizeof *values);
    const char *elements = dense_elements(t, o);
    for (int64_t i = 0; i < o->count; i++)
        values[i] = value_at(o->type, elements, i);
    return values;
}

double *definition_of(trial *t, const bevel_tensor *out) {
    operand *o = operand_of(t, out);
    return o ? o->definition = keep(t, NULL, o->count * sizeof(double)) : NULL;
}

void define_as(trial *t, const bevel_tensor *out, const bevel_tensor *source) {
    if (defines(t))
        operand_of(t, out)->definition = (double *)values_of(t, source);
}

/* ---- Comparing ---- */

static double bound_for(const operand *o, const char *wanted, const double *definition) {
    double largest = 1;
    for (int64_t i = 0; i < o->count; i++) {
        const double value = fabs(definition ? definition[i] : value_at(o->type, wanted, i));
        largest = isfinite(value) && value > largest ? value : largest;
    }
    return o->roundings * largest *
           (o->type.code == BEVEL_CODE_BFLOAT ? 0x1p-8
            : o->type.bits == 16              ? 0x1p-11
            : o->type.bits == 32              ? 0x1p-24
                                              : 0x1p-53);
}

/* Without a tolerance it is bit for bit, except that one NaN is as good as another, and that a
 * definition leaves the sign of 0 open. */
static void compare(trial *t, int number, const operand *o, const char *wanted,
                    const double *definition, bool tolerates) {
    if (t->recipe.skips_float16 && is_type(o->type, BEVEL_FLOAT16))
        return;
    const char *got = dense_elements(t, o);
    const int64_t size = o->type.bits / 8;
    const double bound = tolerates && o->roundings > 0 ? bound_for(o, wanted, definition) : 0;
    if (definition && bound == 0) {
        char *rounded = keep(t, NULL, o->count * size);
        for (int64_t i = 0; i < o->count; i++)
            set_value(o->type, rounded, i, definition[i]);
        wanted = rounded;
    }
    const bool by_bits = !definition || bound == 0;
    if (by_bits && memcmp(got, wanted, o->count * size) == 0)
        return;
    for (int64_t i = 0; i < o->count; i++) {
        if (by_bits && memcmp(got + i * size, wanted + i * size, size) == 0)
            continue;
        const double a = value_at(o->type, got, i),
                     b = by_bits ? value_at(o->type, wanted, i) : definition[i];
        if ((isnan(a) && isnan(b)) ||
            ((definition || bound > 0) && (a == b || fabs(a - b) <= bound)))
            continue;
        fail(t, "element %" PRId64 " of tensor %d is %.17g, expected %.17g", i, number, a, b);
        return;
    }
}

void expect_same(trial *t, const bevel_tensor *out, const bevel_tensor *other) {
    if (is_sound(t))
        compare(t, t->operand_count, operand_of(t, out), dense_elements(t, operand_of(t, other)),
                NULL, false);
}

bool agrees(trial *got, trial *wanted, strictness how) {
    if (wanted->failure[0])
        fail(got, "with plain tensors, %s", wanted->failure);
    if (got->status != wanted->status)
        fail(got, "gave \"%s\", expected \"%s\"", got->message, wanted->message);
    /* A GPU may report a fault a call later than the CPU. */
    if (got->digest != wanted->digest && !(on_gpu(got) && got->status != BEVEL_OK))
        fail(got, "a later status, or a result that is no tensor, differs");
    if (got->failure[0] || got->status != BEVEL_OK || got->omitted)
        return !got->failure[0];
    int number = got->operand_count;
    for (const operand *o = got->operands, *w = wanted->operands; o && w;
         o = o->older, w = w->older, number--) {
        if (o->count != w->count)
            fail(got, "the shape of tensor %d differs", number);
        else if (o->role & (WRITTEN | CHANGED))
            compare(got, number, o, dense_elements(wanted, w),
                    how == SAME_BITS ? NULL : w->definition, how != SAME_BITS);
    }
    return !got->failure[0];
}
