#include "gemm/pairing.h"

/* Walks along k, and gives each k that is still free the nearest partner that it can have. */
typedef struct matcher {
    const int8_t *weights;
    int64_t columns, depth;
    int64_t first_free, loaded;
    /* For the k of the window, at k % BV_WINDOW. */
    int8_t column_weights[BV_WINDOW][BV_WIDEST_PAIRED_STRIP];
    bool taken[BV_WINDOW];
} matcher;

static bool can_pair(const matcher *m, int64_t k, int64_t other) {
    const int8_t *a = m->column_weights[k % BV_WINDOW], *b = m->column_weights[other % BV_WINDOW];
    uint8_t clips = 0;
    for (int n = 0; n < BV_WIDEST_PAIRED_STRIP; n++)
        clips |= (uint16_t)(a[n] + b[n] + 128) > 256;
    return !clips;
}

static void skip_taken(matcher *m) {
    while (m->first_free < m->loaded && m->taken[m->first_free % BV_WINDOW])
        m->first_free++;
}

static void load_window(matcher *m, int64_t window) {
    for (; m->loaded < bv_min(window + BV_WINDOW, m->depth); m->loaded++) {
        m->taken[m->loaded % BV_WINDOW] = false;
        for (int64_t n = 0; n < m->columns; n++)
            m->column_weights[m->loaded % BV_WINDOW][n] = m->weights[n * m->depth + m->loaded];
    }
}

static uint8_t take(matcher *m, int64_t k, int64_t window) {
    m->taken[k % BV_WINDOW] = true;
    return (uint8_t)(k - window);
}

static bv_paired_step next_step(matcher *m) {
    const int64_t window = bv_min(m->first_free, bv_round_up(m->depth, BV_WINDOW) - BV_WINDOW);
    bv_paired_step step = {(uint32_t)window, {BV_NO_PICK, BV_NO_PICK, BV_NO_PICK, BV_NO_PICK}};
    load_window(m, window);
    for (int slot = 0; slot < 4 && m->first_free < m->loaded; slot += 2) {
        const int64_t k = m->first_free;
        step.picks[slot] = take(m, k, window);
        for (int64_t other = k + 1; other < m->loaded; other++)
            if (!m->taken[other % BV_WINDOW] && can_pair(m, k, other)) {
                step.picks[slot + 1] = take(m, other, window);
                break;
            }
        skip_taken(m);
    }
    return step;
}

int64_t bv_count_paired_steps(const int8_t *weights, int64_t columns, int64_t depth) {
    matcher m = {.weights = weights, .columns = columns, .depth = depth};
    int64_t steps = 0;
    for (; m.first_free < depth; steps++)
        next_step(&m);
    return steps;
}

void bv_pack_paired(const int8_t *weights, int64_t columns, int64_t depth, int width,
                    bv_paired_strip *strip) {
    strip->steps = bv_count_paired_steps(weights, columns, depth);
    bv_paired_step *steps = (bv_paired_step *)bv_paired_steps(strip, width);
    matcher m = {.weights = weights, .columns = columns, .depth = depth};
    for (int64_t s = 0; s < strip->steps; s++) {
        const bv_paired_step step = steps[s] = next_step(&m);
        for (int slot = 0; slot < 4; slot++) {
            static const int8_t zeros[BV_WIDEST_PAIRED_STRIP];
            const int8_t *picked =
                step.picks[slot] == BV_NO_PICK
                    ? zeros
                    : m.column_weights[(step.window + step.picks[slot]) % BV_WINDOW];
            for (int n = 0; n < width; n++)
                strip->weights[(s * width + n) * 4 + slot] = picked[n];
        }
    }
}

void bv_unpack_paired(const bv_paired_strip *strip, int width, int64_t columns, int64_t depth,
                      int8_t *weights) {
    const bv_paired_step *steps = bv_paired_steps(strip, width);
    for (int64_t s = 0; s < strip->steps; s++)
        for (int slot = 0; slot < 4; slot++)
            for (int64_t n = 0; n < columns && steps[s].picks[slot] != BV_NO_PICK; n++)
                weights[n * depth + steps[s].window + steps[s].picks[slot]] =
                    strip->weights[(s * width + n) * 4 + slot];
}
