/* A stable LSD radix sort by row. Each task histograms and then scatters its own range. */
#include "embedding/backward.h"

enum { FEWEST_DIGIT_BITS = 4, ITEMS_PER_WORKER = 8192 };

typedef struct sort_pass {
    bv_contribution *from, *to;
    int64_t count, tasks, digits;
    int shift;
    int64_t *places; /* [tasks, digits] */
} sort_pass;

static void count_digits(void *argument, int64_t task, int worker) {
    const sort_pass p = *(const sort_pass *)argument;
    int64_t *counts = memset(p.places + task * p.digits, 0, p.digits * sizeof *counts);
    const int64_t end = bv_part_begin(p.count, p.tasks, task + 1);
    for (int64_t i = bv_part_begin(p.count, p.tasks, task); i < end; i++)
        counts[p.from[i].row >> p.shift & (p.digits - 1)]++;
}

static void move_items(void *argument, int64_t task, int worker) {
    const sort_pass p = *(const sort_pass *)argument;
    int64_t *places = p.places + task * p.digits;
    const int64_t end = bv_part_begin(p.count, p.tasks, task + 1);
    for (int64_t i = bv_part_begin(p.count, p.tasks, task); i < end; i++) {
        bv_contribution *to = &p.to[places[p.from[i].row >> p.shift & (p.digits - 1)]++];
        /* There are more streams than the hardware prefetcher tracks. */
        __builtin_prefetch((char *)to + BV_CACHE_LINE, 1);
        *to = p.from[i];
    }
}

static int bit_length(uint64_t x) { return 64 - __builtin_clzll(x | 1); }

const bv_contribution *bv_sort_contributions(bevel_context *context, bv_contribution *items,
                                             bv_contribution *spare, int64_t count,
                                             uint64_t last_row, int64_t *counts) {
    const int bits = bit_length(last_row);
    const int digit_bits = (int)bv_even_block(
        bits, bv_clamp(bit_length(count), FEWEST_DIGIT_BITS, BV_MOST_DIGIT_BITS), 1);
    const int workers = bv_workers(context, count, ITEMS_PER_WORKER);
    sort_pass p = {items, spare, count, workers, 1 << digit_bits, .places = counts};
    for (; p.shift < bits; p.shift += digit_bits) {
        bv_parallel(context, workers, p.tasks, count_digits, &p);
        for (int64_t digit = 0, place = 0; digit < p.digits; digit++)
            for (int64_t task = 0; task < p.tasks; task++) {
                const int64_t counted = p.places[task * p.digits + digit];
                p.places[task * p.digits + digit] = place;
                place += counted;
            }
        bv_parallel(context, workers, p.tasks, move_items, &p);
        items = p.to;
        p.to = p.from;
        p.from = items;
    }
    return items;
}
