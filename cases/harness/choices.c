/* Numbers, shapes and spoiled arguments, from a seed or from a fuzzer's bytes. */
#include <float.h>

#include "operand.h"

#define POWER(exponent) (INT64_C(1) << (exponent))

static bool are_coprime(uint64_t a, uint64_t b) {
    for (uint64_t rest; b; a = b, b = rest)
        rest = a % b;
    return a == 1;
}

/* A Latin hypercube: each `count` seeds in a row take every value once, in an order of their own
 * for each choice. So a handful of trials on a GPU still meet every type. */
static uint64_t stratified(trial *t, uint64_t count) {
    uint64_t state = t->choices++ << 32 | t->recipe.seed / count;
    const uint64_t first = next_word(&state) % count;
    uint64_t step = next_word(&state) % count;
    while (!are_coprime(step, count))
        step++;
    return (first + t->recipe.seed % count * step) % count;
}

int64_t between(trial *t, int64_t lowest, int64_t highest) {
    const int64_t count = larger(highest - lowest + 1, 1);
    if (t->recipe.purpose == CHECKING)
        return lowest + (int64_t)stratified(t, count);
    int64_t value = 0;
    for (int64_t reach = 1; reach < count && t->recipe.bytes != t->recipe.end; reach *= 256)
        value += reach * *t->recipe.bytes++;
    return lowest + value % count;
}

int64_t one_of(trial *t, const int64_t *values, int count) {
    return values[between(t, 0, count - 1)];
}

bool one_in(trial *t, int64_t count) { return between(t, 1, count) == count; }

/* ---- Lists ---- */

uint64_t new_dice(trial *t) {
    const uint64_t choice = between(t, 0, 65535);
    return choice << 32 | t->choices++;
}

int64_t roll(uint64_t *dice, int64_t lowest, int64_t highest) {
    return lowest + (int64_t)((next_word(dice) >> 32) * larger(highest - lowest + 1, 1) >> 32);
}

int64_t *numbers(trial *t, int64_t count, int64_t lowest, int64_t highest) {
    int64_t *list = keep(t, NULL, count * sizeof *list);
    uint64_t dice = new_dice(t);
    for (int64_t i = 0; i < count; i++)
        list[i] = roll(&dice, lowest, highest);
    return list;
}

uint8_t *random_bytes(trial *t, int64_t count) {
    char *bytes = keep(t, NULL, count);
    fill(BEVEL_UINT8, bytes, count, (contents){.any_bits = true}, 0, new_dice(t));
    return (uint8_t *)bytes;
}

int64_t *offsets_of(trial *t, const int64_t *lengths, int64_t count) {
    int64_t *offsets = keep(t, NULL, (count + 1) * sizeof *offsets);
    for (int64_t i = 0; i < count; i++)
        offsets[i + 1] = offsets[i] + lengths[i];
    return offsets;
}

/* ---- Spoiling ---- */

bool spoils(trial *t) {
    const bool does =
        t->recipe.purpose == FUZZING && between(t, 0, 255) > 255 - t->recipe.spoil_rate;
    t->spoiled |= does;
    return does;
}

static bool omits(trial *t) {
    const bool does = t->recipe.purpose == FUZZING && one_in(t, 2) && spoils(t);
    t->omitted |= does;
    return does;
}

int64_t integer(trial *t, int64_t valid) {
    if (!spoils(t))
        return valid;
    const int64_t near = (int64_t)((uint64_t)valid + ONE_OF(t, 1, -1));
    return ONE_OF(t, near, near, 0, -1, 1, 2, 7, 256, POWER(16), POWER(23), POWER(24),
                  POWER(24) + 1, INT32_MAX, INT32_MIN, POWER(32), POWER(48), INT64_MAX, INT64_MIN);
}

int32_t integer32(trial *t, int64_t valid) {
    return (int32_t)larger(smaller(integer(t, valid), INT32_MAX), INT32_MIN);
}

int64_t length_of(trial *t, int64_t valid) { return smaller(integer(t, valid), valid); }

int32_t axis_of(trial *t, bevel_shape shape, int64_t axis) {
    return integer32(t, one_in(t, 2) ? axis - shape.ndim : axis);
}

double real(trial *t, double valid) {
    static const double odd[] = {0,       -0.0,   -1,     1,    0.5,      1e-45,
                                 FLT_MIN, 1e-20,  65520,  1e20, FLT_MAX,  -FLT_MAX,
                                 1e300,   -1e300, 1e-300, NAN,  INFINITY, -INFINITY};
    return spoils(t) ? odd[between(t, 0, COUNT(odd) - 1)] : valid;
}

void *pointer(trial *t, const void *valid) { return omits(t) ? NULL : (void *)valid; }

const void *sized(trial *t, const void *valid) {
    const size_t size = *(const size_t *)valid;
    if (!omits(t))
        return keep(t, valid, size);
    if (one_in(t, 3))
        return NULL;
    const size_t older = 8 * between(t, 1, (int64_t)size / 8);
    size_t *copy = keep(t, valid, older);
    *copy = ONE_OF(t, older, older, 0, size + 8, -1);
    return copy;
}

int64_t any_fault(trial *t, int64_t kinds) {
    return named(t, "fault", one_in(t, 8) && !t->recipe.preset[0] ? between(t, 1, kinds) : 0);
}

/* ---- Shapes ---- */

/* A vast size gets furthest in a tensor that another size empties, so one draws the other. */
int64_t extent(trial *t, int64_t most) {
    const bool follows = t->odd_extent != 1 && one_in(t, 3);
    if (!follows && !spoils(t))
        return between(t, 1, most);
    t->spoiled = true;
    if (follows ? t->odd_extent > 0 : !one_in(t, 3))
        return t->odd_extent = 0;
    return t->odd_extent = ONE_OF(t, POWER(20), POWER(24), INT32_MAX, POWER(31), POWER(32),
                                  POWER(40), POWER(50), POWER(57));
}

/* A check's large sizes are its presets, which keeps its time under an emulator known. */
static bool goes_long(trial *t, int64_t rarity) {
    return t->recipe.purpose == FUZZING && one_in(t, rarity);
}

int64_t long_extent(trial *t, int64_t most, int64_t longest) {
    return extent(t, goes_long(t, 16) ? longest : most);
}

bevel_shape shape_of(const int64_t *sizes, int count) {
    bevel_shape shape = {.ndim = count};
    memcpy(shape.sizes, sizes, count * sizeof *sizes);
    return shape;
}

int64_t elements_of(bevel_shape shape) {
    int64_t count = 1;
    for (int d = 0; d < shape.ndim; d++)
        count = product(count, shape.sizes[d]);
    return count;
}

bevel_shape any_shape(trial *t, int fewest_dims, int most_dims) {
    bevel_shape shape = {.ndim = (int32_t)between(t, fewest_dims, most_dims)};
    const int64_t longest = between(t, 0, shape.ndim - 1);
    int64_t room = goes_long(t, 32) ? 100000 : ONE_OF(t, 40, 300, 2000, t->recipe.small ? 9 : 4000);
    for (int d = 0; d < shape.ndim; d++) {
        shape.sizes[d] = d == longest ? 1 : extent(t, smaller(room, shape.ndim > 3 ? 4 : 20));
        room = larger(room / larger(shape.sizes[d], 1), 1);
    }
    if (shape.ndim > 0)
        shape.sizes[longest] = extent(t, room);
    return named_shape(t, "shape", shape);
}

void draw_window(trial *t, geometry *g) {
    bevel_window w = bevel_window_defaults();
    const bevel_shape given = named_shape(t, "image", (bevel_shape){0});
    const bool strided = between(t, 0, 2) && !g->unstrided && !given.ndim;
    const int64_t widest = g->unpadded || given.ndim ? 0 : ONE_OF(t, 1, 2, 3);
    g->image = SHAPE(1, 1);
    for (int d = 2 - g->dims; d < 2; d++) {
        const int64_t dilation = strided ? ONE_OF(t, 1, 1, 1, 2, 2, 3) : 1;
        const int64_t before = named(t, "padding", between(t, 0, widest));
        const int64_t after = named(t, "padding", between(t, 0, widest));
        const int64_t reach = (smaller(g->kernel.sizes[d], 64) - 1) * dilation - before - after;
        g->image.sizes[d] = given.ndim
                                ? given.sizes[d]
                                : larger(reach, 0) + g->margin + long_extent(t, 4 + 3 * d, 40);
        w.stride[d] = integer32(t, named(t, "stride", strided ? ONE_OF(t, 1, 1, 2, 2, 3) : 1));
        w.dilation[d] = integer32(t, dilation);
        w.padding_before[d] = integer32(t, before);
        w.padding_after[d] = integer32(t, after);
    }
    g->window = sized(t, &w);
}
