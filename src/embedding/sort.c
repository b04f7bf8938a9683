/* A radix sort from the lowest digit. Each task counts and then moves its own stretch. */
#include "embedding/sort.h"

enum { FEWEST_DIGIT_BITS = 4, MOST_DIGIT_BITS = 10, ITEMS_PER_WORKER = 8192 };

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
        __builtin_prefetch((char *)to + BV_CACHE_LINE,
                           1); /* more streams than the processor follows */
        *to = p.from[i];
    }
}

static int bit_length(uint64_t x) { return 64 - __builtin_clzll(x | 1); }

bevel_status bv_sort_contributions(bevel_context *context, bv_contribution **items, int64_t count,
                                   uint64_t last_row) {
    const int bits = bit_length(last_row);
    const int digit_bits = (int)bv_even_block(
        bits, bv_clamp(bit_length(count), FEWEST_DIGIT_BITS, MOST_DIGIT_BITS), 1);
    sort_pass p = {.from = *items,
                   .count = count,
                   .tasks = bv_workers(context, count, ITEMS_PER_WORKER),
                   .digits = 1 << digit_bits};
    BV_TRY(bv_scratch_take(context, count, sizeof *p.to, &p.to));
    BV_TRY(bv_scratch_take(context, p.tasks * p.digits, sizeof *p.places, &p.places));
    for (; p.shift < bits; p.shift += digit_bits) {
        bv_parallel(context, (int)p.tasks, p.tasks, count_digits, &p);
        for (int64_t digit = 0, place = 0; digit < p.digits; digit++)
            for (int64_t task = 0; task < p.tasks; task++) {
                const int64_t counted = p.places[task * p.digits + digit];
                p.places[task * p.digits + digit] = place;
                place += counted;
            }
        bv_parallel(context, (int)p.tasks, p.tasks, move_items, &p);
        *items = p.to;
        p.to = p.from;
        p.from = *items;
    }
    return BEVEL_OK;
}
