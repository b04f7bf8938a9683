/* int8 products on x86 without VNNI, for weights that pair up as pairing.h describes. Eight k take
 * six instructions in pairs and five in pairs of pairs, where int8_madd.c takes eight. */
#include "gemm/microkernel.h"
#include "gemm/pairing.h"
#include "simd/simd.h"

/* Wide, so that one shuffle serves many columns. Beside the sums, pairs need four registers and
 * pairs of pairs seven. */
enum {
    TILE_VECTORS = 4,
    TILE_COLUMNS = TILE_VECTORS * V_LANES,
    MOST_ROWS = 6,
    L1_BYTES = 16 << 10, /* of a strip at a time, where tiles are too low to stream it from L2 */
    LONE_TILE_AHEAD =
        2 << 10, /* the bytes by which prefetches lead a tile that has a strip alone */
};

BV_INLINE int tile_rows(bv_pairing form) { return V_REGISTERS == 32 ? MOST_ROWS : 4 - form.pairs; }

BV_INLINE int step_lines(bv_pairing form) {
    return (int)bv_ceil_div(form.pairs * bv_pair_bytes(form), BV_CACHE_LINE);
}

/* Assembly, so that the weights stay a memory operand: no register is left to hold them. */
BV_INLINE vu32 multiply_add(vu32 sums, bool first, int pairs, const vu8 a[2], const vu8 *weights,
                            vi16 ones) {
    vi16 products, more;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a[0]), "m"(weights[0]));
    if (pairs == 2) {
        __asm__("vpmaddubsw %2, %1, %0" : "=v"(more) : "v"(a[1]), "m"(weights[TILE_VECTORS + 1]));
        products += more;
    }
    if (first)
        return vi16_dot(products, ones);
    __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(vi16_dot(products, ones)));
    return sums;
}

/* Some steps of a strip. */
typedef struct stretch {
    const bv_paired_step *steps, *end;
    const vu8 *loads;
    bool accumulate;
    bool has_few_tiles; /* so that one prefetch a step would skip lines */
} stretch;

BV_INLINE void take_step(bv_pairing form, const bv_paired_step *step, const vu8 *loads,
                         const char *const *a, int rows, int vectors, bool first,
                         vu32 sums[][TILE_VECTORS]) {
    const vi16 ones = (vi16){0} + 1;
    const vu8 picks[2] = {form.by_lane ? loads[TILE_VECTORS] : (vu8)vi32_broadcast(step->picks),
                          form.pairs == 2 ? loads[2 * TILE_VECTORS + 1] : (vu8){0}};
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        const vu8 window = vu8_broadcast_16(a[r] + step->window);
        const vu8 picked[2] = {vu8_shuffle_16(window, picks[0]), vu8_shuffle_16(window, picks[1])};
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            sums[r][v] = multiply_add(sums[r][v], first, form.pairs, picked, loads + v, ones);
    }
}

/* All but the first. Even a test of `prefetches` in this loop would cost 3%. */
BV_INLINE void take_steps(bv_pairing form, stretch s, const char *const *a, int rows, int vectors,
                          int prefetches, bv_prefetcher *ahead, vu32 sums[][TILE_VECTORS]) {
    while (++s.steps < s.end) {
        s.loads += form.pairs * bv_pair_bytes(form) / V_BYTES;
        take_step(form, s.steps, s.loads, a, rows, vectors, false, sums);
        for (int i = 0; i < prefetches; i++) /* GCC would apply BV_UNROLL to the outer loop */
            bv_prefetch_step(ahead);
    }
}

BV_INLINE void tile(const bv_gemm_strip *strip, bv_pairing form, stretch s, int64_t row, int rows,
                    int vectors, bv_prefetcher *ahead) {
    vu32 sums[MOST_ROWS][TILE_VECTORS] = {0};
    const char *a[MOST_ROWS];
    BV_UNROLL
    for (int r = 0; r < rows; r++)
        a[r] = strip->a + (row + r) * strip->a_stride;
    take_step(form, s.steps, s.loads, a, rows, vectors, true, sums);
    if (form.streams && s.has_few_tiles)
        take_steps(form, s, a, rows, vectors, step_lines(form), ahead, sums);
    else
        take_steps(form, s, a, rows, vectors, form.streams, ahead, sums);
    BV_UNROLL
    for (int r = 0; r < rows; r++) {
        vu32 *c = (vu32 *)((char *)strip->c + (row + r) * strip->c_stride);
        BV_UNROLL
        for (int v = 0; v < vectors; v++)
            c[v] = form.streams && s.accumulate ? c[v] + sums[r][v] : sums[r][v];
    }
}

/* The strip comes by value, so that stores to C cannot be thought to change it. */
BV_INLINE void multiply_rows(bv_gemm_strip strip, bv_pairing form, int vectors) {
    const bv_paired_strip *paired = (const bv_paired_strip *)strip.b;
    const int64_t step_bytes = form.pairs * bv_pair_bytes(form), steps = paired->steps;
    const int64_t tiles = bv_ceil_div(strip.rows, tile_rows(form));
    const bool has_few_tiles = tiles < step_lines(form);
    const int64_t pace = bv_ceil_div(step_bytes, tiles * (has_few_tiles ? step_lines(form) : 1));
    const int64_t most = form.streams && V_REGISTERS == 16 && tiles > 1
                             ? bv_even_block(steps, L1_BYTES / step_bytes, 1)
                             : steps;
    /* A tile of one row is bound by its loads, so four rows go as two and two. */
    const int64_t spared = form.streams && tile_rows(form) == 3 && strip.rows % 3 == 1 ? 4 : 0;
    for (int64_t first = 0; first < steps; first += most) {
        const int64_t end = bv_min(first + most, steps);
        const stretch s = {bv_paired_steps(paired) + first, bv_paired_steps(paired) + end,
                           (const vu8 *)(paired->loads + first * step_bytes), first > 0,
                           has_few_tiles};
        bv_prefetcher ahead = {
            (uintptr_t)paired->loads + (tiles > 1 ? end * step_bytes : LONE_TILE_AHEAD), pace};
        int64_t row = 0;
        for (; row + tile_rows(form) <= strip.rows - spared; row += tile_rows(form))
            tile(&strip, form, s, row, tile_rows(form), vectors, &ahead);
        for (; tile_rows(form) > 2 && row + 2 <= strip.rows; row += 2)
            tile(&strip, form, s, row, 2, vectors, &ahead);
        if (row < strip.rows)
            tile(&strip, form, s, row, 1, vectors, &ahead);
    }
}

BV_INLINE void multiply_as(const bv_gemm_strip *strip, int pairs, bool by_lane, bool streams) {
    const bv_pairing form = {TILE_COLUMNS, pairs, by_lane, streams};
    if (strip->columns <= V_LANES)
        multiply_rows(*strip, form, 1);
    else if (strip->columns <= 2 * V_LANES)
        multiply_rows(*strip, form, 2);
    else if (strip->columns <= 3 * V_LANES)
        multiply_rows(*strip, form, 3);
    else
        multiply_rows(*strip, form, TILE_VECTORS);
}

static void multiply(const bv_gemm_strip *strip) {
    BV_ASSERT(bv_strip_fits(strip, TILE_COLUMNS, BV_WINDOW));
    BV_ASSERT(!strip->accumulate); /* a paired strip cannot be cut along k */
    const bv_pairing form = ((const bv_paired_strip *)strip->b)->form;
    if (form.pairs == 2)
        multiply_as(strip, 2, true, true);
    else if (form.by_lane && form.streams)
        multiply_as(strip, 1, true, true);
    else if (form.by_lane)
        multiply_as(strip, 1, true, false);
    else if (form.streams)
        multiply_as(strip, 1, false, true);
    else
        multiply_as(strip, 1, false, false);
}

const bv_int8_gemm BV_TIERED(bv_int8_paired) = {
    .kernel = {.multiply = multiply,
               .tile_rows = MOST_ROWS, /* a multiple of each tile's */
               .tile_columns = TILE_COLUMNS,
               .k_group = 4,
               .k_step = BV_WINDOW,
               .a_size = 1,
               .b_size = 1,
               .c_size = 4},
};
