#include "gemm/pairing.h"

typedef int8_t column_weights[BV_WIDEST_PAIRED_STRIP];

/* Walks along k, and gives each k that is still free the heaviest partner that it can have, which
 * saves the light ones for those that need them. */
typedef struct matcher {
    const int8_t *weights;
    int64_t columns, depth;
    int64_t first_free, loaded;
    /* For the k of the window, at k % BV_WINDOW. */
    column_weights left[BV_WINDOW]; /* what no step has taken yet */
    int32_t heft[BV_WINDOW];        /* the sum of its squares, or TAKEN */
} matcher;

enum { TAKEN = -1, MOST_SUM = 128 };

static bool can_pair(const int8_t *a, const int8_t *b) {
    uint8_t clips = 0;
    for (int n = 0; n < BV_WIDEST_PAIRED_STRIP; n++)
        clips |= (uint16_t)(a[n] + b[n] + MOST_SUM) > 2 * MOST_SUM;
    return !clips;
}

static void weigh(matcher *m, int64_t k) {
    const int8_t *weights = m->left[k % BV_WINDOW];
    int32_t heft = 0;
    for (int n = 0; n < BV_WIDEST_PAIRED_STRIP; n++)
        heft += weights[n] * weights[n];
    m->heft[k % BV_WINDOW] = heft;
}

static void load_window(matcher *m, int64_t window) {
    for (; m->loaded < bv_min(window + BV_WINDOW, m->depth); m->loaded++) {
        const int8_t *from = m->weights + m->loaded;
        int8_t *to = m->left[m->loaded % BV_WINDOW];
        for (int64_t n = 0, columns = m->columns, depth = m->depth; n < columns; n++)
            to[n] = from[n * depth];
        weigh(m, m->loaded);
    }
}

/* Among the free k of the window, or -1. With `partner`, only those that pair with it count. */
static int64_t heaviest(const matcher *m, const int8_t *partner) {
    int64_t found = -1;
    int32_t most = TAKEN;
    for (int64_t k = m->first_free; k < m->loaded; k++)
        if (m->heft[k % BV_WINDOW] > most &&
            (!partner || can_pair(partner, m->left[k % BV_WINDOW]))) {
            found = k;
            most = m->heft[k % BV_WINDOW];
        }
    return found;
}

static void take(matcher *m, int64_t k, int8_t *weights) {
    memcpy(weights, m->left[k % BV_WINDOW], sizeof(column_weights));
    m->heft[k % BV_WINDOW] = TAKEN;
    while (m->first_free < m->loaded && m->heft[m->first_free % BV_WINDOW] == TAKEN)
        m->first_free++;
}

static void take_part(matcher *m, int64_t k, const int8_t *partner, int8_t *weights) {
    int8_t *left = m->left[k % BV_WINDOW];
    for (int n = 0; n < BV_WIDEST_PAIRED_STRIP; n++) {
        weights[n] = (int8_t)bv_clamp(left[n], -MOST_SUM - partner[n], MOST_SUM - partner[n]);
        left[n] = (int8_t)(left[n] - weights[n]);
    }
    weigh(m, k);
}

/* Writes the weights of each slot that has a pick. */
static bv_paired_step next_step(matcher *m, column_weights slots[4]) {
    const int64_t window = bv_min(m->first_free, bv_round_up(m->depth, BV_WINDOW) - BV_WINDOW);
    bv_paired_step step = {(uint32_t)window, {BV_NO_PICK, BV_NO_PICK, BV_NO_PICK, BV_NO_PICK}};
    load_window(m, window);
    for (int slot = 0; slot < 4 && m->first_free < m->loaded; slot += 2) {
        step.picks[slot] = (uint8_t)(m->first_free - window);
        take(m, m->first_free, slots[slot]);
        int64_t other = heaviest(m, slots[slot]);
        if (other >= 0)
            take(m, other, slots[slot + 1]);
        else if ((other = heaviest(m, NULL)) >= 0)
            take_part(m, other, slots[slot], slots[slot + 1]);
        if (other >= 0)
            step.picks[slot + 1] = (uint8_t)(other - window);
    }
    return step;
}

int64_t bv_count_paired_steps(const int8_t *weights, int64_t columns, int64_t depth) {
    matcher m = {.weights = weights, .columns = columns, .depth = depth};
    column_weights slots[4];
    int64_t steps = 0;
    for (; m.first_free < depth; steps++)
        next_step(&m, slots);
    return steps;
}

void bv_pack_paired(const int8_t *weights, int64_t columns, int64_t depth, int width, int64_t room,
                    bv_paired_strip *strip) {
    strip->room = room;
    bv_paired_step *steps = (bv_paired_step *)bv_paired_steps(strip, width);
    matcher m = {.weights = weights, .columns = columns, .depth = depth};
    int64_t s = 0;
    for (; m.first_free < depth; s++) {
        column_weights slots[4] = {0};
        steps[s] = next_step(&m, slots);
        for (int n = 0; n < width; n++)
            for (int slot = 0; slot < 4; slot++)
                strip->weights[(s * width + n) * 4 + slot] = slots[slot][n];
    }
    strip->steps = s;
}

void bv_unpack_paired(const bv_paired_strip *strip, int width, int64_t columns, int64_t depth,
                      int8_t *weights) {
    const bv_paired_step *steps = bv_paired_steps(strip, width);
    memset(weights, 0, columns * depth);
    for (int64_t s = 0; s < strip->steps; s++)
        for (int slot = 0; slot < 4; slot++)
            for (int64_t n = 0; n < columns && steps[s].picks[slot] != BV_NO_PICK; n++)
                weights[n * depth + steps[s].window + steps[s].picks[slot]] +=
                    strip->weights[(s * width + n) * 4 + slot];
}
