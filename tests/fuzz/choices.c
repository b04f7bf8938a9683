#include <float.h>

#include "trial.h"

#define POWER(exponent) (INT64_C(1) << (exponent))

int64_t between(trial *t, int64_t lowest, int64_t highest) {
    const int64_t count = highest - lowest + 1;
    int64_t value = 0;
    for (int64_t reach = 1; reach < count && t->bytes < t->end; reach *= 256)
        value += reach * *t->bytes++;
    return count > 0 ? lowest + value % count : lowest;
}

int64_t one_of(trial *t, const int64_t *values, int64_t count) {
    return values[between(t, 0, count - 1)];
}

bool one_in(trial *t, int64_t count) { return between(t, 1, count) == count; }

bevel_shape shape_of(const int64_t *sizes, int64_t count) {
    bevel_shape shape = {.ndim = (int32_t)count};
    memcpy(shape.sizes, sizes, count * sizeof *sizes);
    return shape;
}

uint64_t next_word(uint64_t *state) { /* SplitMix64 */
    uint64_t word = *state += UINT64_C(0x9e3779b97f4a7c15);
    word = (word ^ word >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    word = (word ^ word >> 27) * UINT64_C(0x94d049bb133111eb);
    return word ^ word >> 31;
}

/* ---- Spoiling ---- */

bool spoils(trial *t) {
    const bool does = between(t, 0, 255) > 255 - t->spoil_rate;
    t->outcome.spoiled |= does;
    return does;
}

static int64_t odd_integer(trial *t, int64_t valid) {
    const int64_t near = (int64_t)((uint64_t)valid + ONE_OF(t, 1, -1));
    return ONE_OF(t, near, near, 0, -1, 1, 2, 7, 256, POWER(16), POWER(23), POWER(24),
                  POWER(24) + 1, INT32_MAX, INT32_MIN, POWER(32), POWER(48), INT64_MAX, INT64_MIN);
}

int64_t integer(trial *t, int64_t valid) { return spoils(t) ? odd_integer(t, valid) : valid; }

int32_t integer32(trial *t, int64_t valid) {
    return (int32_t)bv_clamp(integer(t, valid), INT32_MIN, INT32_MAX);
}

double real(trial *t, double valid) {
    static const double odd[] = {0,       -0.0,   -1,     1,    0.5,      1e-45,
                                 FLT_MIN, 1e-20,  65520,  1e20, FLT_MAX,  -FLT_MAX,
                                 1e300,   -1e300, 1e-300, NAN,  INFINITY, -INFINITY};
    return spoils(t) ? odd[between(t, 0, BV_COUNT(odd) - 1)] : valid;
}

void *pointer(trial *t, const void *valid) {
    if (!one_in(t, 2) || !spoils(t))
        return (void *)valid;
    t->omitted = true;
    return NULL;
}

const void *sized(trial *t, const void *valid) {
    const size_t size = *(const size_t *)valid;
    if (!one_in(t, 2) || !spoils(t))
        return keep(t, valid, size);
    t->omitted = true;
    if (one_in(t, 3))
        return NULL;
    const size_t older = 8 * between(t, 1, (int64_t)size / 8);
    size_t *copy = keep(t, valid, older);
    *copy = ONE_OF(t, older, older, 0, size + 8, -1);
    return copy;
}

/* ---- Shapes ---- */

/* A vast size gets furthest in a tensor that another size empties, so one draws the other. */
int64_t extent(trial *t, int64_t most) {
    const bool follows = t->odd_extent != 1 && one_in(t, 3);
    if (!follows && !spoils(t))
        return between(t, 1, most);
    t->outcome.spoiled = true;
    if (follows ? t->odd_extent > 0 : !one_in(t, 3))
        return t->odd_extent = 0;
    return t->odd_extent = ONE_OF(t, POWER(20), POWER(24), INT32_MAX, POWER(31), POWER(32),
                                  POWER(40), POWER(50), POWER(57));
}

int64_t long_extent(trial *t, int64_t most, int64_t longest) {
    return extent(t, one_in(t, 16) ? longest : most);
}

int64_t elements_of(bevel_shape shape) {
    int64_t count = 1;
    for (int d = 0; d < shape.ndim; d++)
        count = bv_product(count, shape.sizes[d]);
    return count;
}

bevel_shape any_shape(trial *t, int fewest_dims, int most_dims) {
    bevel_shape shape = {.ndim = (int32_t)between(t, fewest_dims, most_dims)};
    const int64_t longest = between(t, 0, shape.ndim - 1);
    int64_t room = one_in(t, 32) ? 100000 : ONE_OF(t, 40, 300, 2000);
    for (int d = 0; d < shape.ndim; d++) {
        shape.sizes[d] = d == longest ? 1 : extent(t, bv_min(room, shape.ndim > 3 ? 4 : 18));
        room = bv_max(room / bv_max(shape.sizes[d], 1), 1);
    }
    if (shape.ndim > 0)
        shape.sizes[longest] = extent(t, room);
    return shape;
}

int32_t axis_of(trial *t, bevel_shape shape, int64_t axis) {
    return integer32(t, one_in(t, 2) ? axis - shape.ndim : axis);
}

/* ---- Types ---- */

static bevel_dtype type_among(trial *t, const bevel_dtype *types, int64_t count) {
    return types[between(t, 0, count - 1)];
}

bevel_dtype any_type(trial *t) {
    return type_among(
        t, LIST(bevel_dtype, BEVEL_FLOAT32, BEVEL_FLOAT64, BEVEL_FLOAT16, BEVEL_BFLOAT16,
                BEVEL_BOOL, BEVEL_UINT8, BEVEL_INT8, BEVEL_INT32, BEVEL_INT64,
                bevel_dtype_of(BEVEL_CODE_INT, 16), bevel_dtype_of(BEVEL_CODE_UINT, 16),
                bevel_dtype_of(BEVEL_CODE_UINT, 32), bevel_dtype_of(BEVEL_CODE_UINT, 64)));
}

bevel_dtype float_type(trial *t) {
    return type_among(t, LIST(bevel_dtype, BEVEL_FLOAT32, BEVEL_FLOAT32, BEVEL_FLOAT16,
                              BEVEL_BFLOAT16, BEVEL_FLOAT64));
}

bevel_dtype index_type(trial *t) { return one_in(t, 2) ? BEVEL_INT32 : BEVEL_INT64; }
bevel_dtype code_type(trial *t) { return one_in(t, 2) ? BEVEL_INT8 : BEVEL_UINT8; }

/* ---- Arguments that families share ---- */

const bevel_window *any_window(trial *t, int dims, const int64_t kernel[2], int64_t image[2]) {
    bevel_window w = bevel_window_defaults();
    const bool strided = one_in(t, 2);
    for (int d = 2 - dims; d < 2; d++) {
        const int64_t dilation = strided ? between(t, 1, 3) : 1;
        const int64_t before = between(t, 0, 3), after = between(t, 0, 3);
        const int64_t least = (bv_min(kernel[d], 64) - 1) * dilation + 1 - before - after;
        image[d] = bv_max(least - 1, 0) + long_extent(t, 8, 40);
        w.stride[d] = integer32(t, strided ? between(t, 1, 3) : 1);
        w.dilation[d] = integer32(t, dilation);
        w.padding_before[d] = integer32(t, before);
        w.padding_after[d] = integer32(t, after);
    }
    return sized(t, &w);
}

const bevel_quantization *per_tensor(trial *t, bevel_dtype type) {
    const int64_t lowest = type.code == BEVEL_CODE_INT ? -128 : 0;
    bevel_quantization q = bevel_per_tensor((float)real(t, (double)between(t, 1, 256) / 1024), 0);
    q.zero_point = integer32(t, one_in(t, 2) ? between(t, lowest, lowest + 255) : 0);
    q.convention = integer32(t, between(t, 0, 1));
    return sized(t, &q);
}

int64_t *numbers(trial *t, int64_t count, int64_t lowest, int64_t highest) {
    int64_t *list = keep(t, NULL, count * sizeof *list);
    uint64_t state = between(t, 0, 255);
    for (int64_t i = 0; i < count; i++)
        list[i] = lowest + (int64_t)(next_word(&state) % bv_max(highest - lowest + 1, 1));
    return list;
}

int64_t *any_lengths(trial *t, int64_t count) {
    int64_t *lengths = numbers(t, count, 0, count > 100 ? 2 : ONE_OF(t, 3, 1, 0, 12, 40));
    for (int i = 0; i < 2 && count > 0 && one_in(t, 12); i++)
        lengths[between(t, 0, count - 1)] = between(t, 0, one_in(t, 4) ? 40000 : 2500);
    return lengths;
}

int64_t *offsets_of(trial *t, const int64_t *lengths, int64_t count) {
    int64_t *offsets = keep(t, NULL, (count + 1) * sizeof *offsets);
    for (int64_t i = 0; i < count; i++)
        offsets[i + 1] = offsets[i] + lengths[i];
    return offsets;
}
