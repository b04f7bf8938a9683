/* The partitioner, and what only C callers can get wrong. `bevel check` covers the kernels. */
#include <stdlib.h>

#include "core/context.h"
#include "core/partition.h"
#include "support.h"

enum { SEGMENTS = 5000, BLOCK = 100, VALUE_COST = 8, SEGMENT_COST = 40, MOST_TASKS = 256 };

typedef struct tally {
    const int64_t *offsets;
    _Atomic int64_t seen[SEGMENTS], visits[SEGMENTS];
    int64_t costs[MOST_TASKS];
    atomic_int *slots, faults;
} tally;

static void count_span(void *job, const bv_span *span) {
    tally *t = job;
    for (int64_t i = 0; i < span->count; i++) {
        const int64_t segment = span->segment + i, length = span->bounds[i + 1] - span->bounds[i];
        t->faults += span->bounds[i] != t->offsets[segment] + span->skipped || length > BLOCK;
        t->faults += span->is_piece != (t->offsets[segment + 1] - t->offsets[segment] > BLOCK);
        t->seen[segment] += length;
        t->visits[segment]++;
        t->costs[span->task] += length * VALUE_COST + (span->skipped == 0 ? SEGMENT_COST : 0);
    }
    if (span->is_piece)
        t->faults += span->skipped % BLOCK != 0 || t->slots[span->slot]++ != 0;
}

static void tasks_cover_everything_once_at_even_cost(void **state) {
    for (int skew = 0; skew < 4; skew++) {
        static int64_t offsets[SEGMENTS + 1] = {3};
        for (int64_t i = 0; i < SEGMENTS; i++) {
            const int64_t lengths[] = {i * 7 % 203, i == 1234 ? 1000000 : 0, 100000 / (i + 1), 101};
            offsets[i + 1] = offsets[i] + lengths[skew];
        }
        bv_indices list;
        __attribute__((cleanup(bv_call_leave))) bv_call call;
        bv_call_enter(*state, &call);
        assert_ok(
            bv_read_offsets(*state, TENSOR(offsets, BEVEL_INT64, SEGMENTS + 1), INT64_MAX, &list));
        const bv_partition p = {&list,      SEGMENTS,     1, offsets[0], offsets[SEGMENTS], BLOCK,
                                VALUE_COST, SEGMENT_COST, 0};
        const int64_t tasks = bv_partition_tasks(&p);
        assert_in_range(tasks, 10, MOST_TASKS);
        static tally t;
        t = (tally){.offsets = offsets, .slots = calloc(bv_piece_slots(&p), sizeof *t.slots)};
        bv_for_each_span(*state, &p, count_span, &t);
        free(t.slots);

        assert_int_equal(t.faults, 0);
        for (int64_t i = 0; i < SEGMENTS; i++) {
            assert_int_equal(t.seen[i], offsets[i + 1] - offsets[i]);
            assert_int_equal(t.visits[i], bv_max(1, bv_ceil_div(t.seen[i], BLOCK)));
        }
        for (int64_t task = 1; task < tasks - 1; task++)
            assert_true(llabs(t.costs[task] - t.costs[0]) <=
                        2 * (BLOCK * VALUE_COST + SEGMENT_COST));
    }
}

/* torchrec#2957 and FBGEMM#6122 */
static void an_output_of_the_wrong_size_is_refused_untouched(void **state) {
    const int64_t values[] = {1, 2, 3, 4}, lengths[] = {1, 1, 2, 0}, order[] = {1, 0};
    int64_t out_values[4] = {0}, out_lengths[4] = {0};
    const bevel_jagged in = {TENSOR(values, BEVEL_INT64, 4), TENSOR(lengths, BEVEL_INT64, 2, 2),
                             NULL};
    bevel_jagged out = {TENSOR(out_values, BEVEL_INT64, 3), TENSOR(out_lengths, BEVEL_INT64, 2, 2),
                        NULL};
    const bevel_selection selection = bevel_selection_of(TENSOR(order, BEVEL_INT64, 2));
    assert_refused(*state, bevel_jagged_select(*state, &in, &selection, &out), BEVEL_ERROR_VALUE,
                   "out.values has shape [3], expected [4]");
    assert_int_equal(out_values[0] | out_lengths[0], 0);
    out.values = TENSOR(out_values, BEVEL_INT64, 4);
    assert_ok(bevel_jagged_select(*state, &in, &selection, &out));
    assert_memory_equal(out_values, ((int64_t[]){3, 4, 1, 2}), sizeof out_values);
    assert_memory_equal(out_lengths, ((int64_t[]){2, 0, 1, 1}), sizeof out_lengths);
}

static void regroup_refuses_columns_that_are_not_there(void **state) {
    float from[4] = {0}, to[4];
    const int64_t blocks[] = {0, 1, 2};
    assert_refused(*state,
                   bevel_regroup(*state, TENSOR(from, BEVEL_FLOAT32, 2, 2), 1,
                                 TENSOR(blocks, BEVEL_INT64, 1, 3),
                                 TENSOR(to, BEVEL_FLOAT32, 2, 2)),
                   BEVEL_ERROR_INDEX, "block 0");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tasks_cover_everything_once_at_even_cost),
        cmocka_unit_test(an_output_of_the_wrong_size_is_refused_untouched),
        cmocka_unit_test(regroup_refuses_columns_that_are_not_there),
    };
    return RUN_TESTS(tests, open_group, close_group);
}
