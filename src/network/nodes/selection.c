/* NonZero, Compress and NonMaxSuppression, whose shapes depend on the data. A step counts, and the
 * rest of the plan holds for as long as that count does. */
#include "network/nodes/indexing.h"
#include "network/nodes/ranking.h"

static bevel_status read_count(bv_planner *p, const bv_value *counter, int64_t *count) {
    return bv_read_ints(p, counter, 1, count, &(int){0});
}

/* ---- NonZero and Compress ---- */

static inline bool is_set(const bv_view *x, int64_t i) {
    return x->type == BV_BOOL ? x->data[i] != 0
                              : bv_load_number(x->type, x->data + i * bv_type_size(x->type)) != 0;
}

static bevel_status run_count(bevel_context *context, const void *plan, const bv_view *operands,
                              void *scratch) {
    int64_t count = 0;
    for (int64_t i = 0; i < operands->count; i++)
        count += is_set(operands, i);
    *(int64_t *)operands[1].data = count;
    return BEVEL_OK;
}

static bevel_status run_non_zero(bevel_context *context, const void *plan, const bv_view *operands,
                                 void *scratch) {
    const bv_view *x = &operands[0];
    const int64_t count = operands[1].shape[1];
    int64_t *out = (int64_t *)operands[1].data, found = 0;
    for (int64_t i = 0; i < x->count && found < count; i++) {
        if (!is_set(x, i))
            continue;
        for (int64_t d = x->ndim - 1, rest = i; d >= 0; rest /= x->shape[d--])
            out[d * count + found] = rest % x->shape[d];
        found++;
    }
    return found == count
               ? BEVEL_OK
               : BV_FAIL(context, BEVEL_ERROR_VALUE, "'%.100s' changed during the run", x->name);
}

static bevel_status plan_non_zero(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    bv_value x, counter;
    int64_t shape[] = {in->view.ndim, 0};
    BV_TRY(bv_in_order(p, in, NULL, &x));
    BV_TRY(bv_new_value(p, BV_I64, 0, NULL, NULL, &counter));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_count, BV_OPERANDS(&x, &counter)}));
    BV_TRY(read_count(p, &counter, &shape[1]));
    BV_TRY(bv_new_value(p, BV_I64, 2, shape, NULL, out));
    return bv_emit(p, &(bv_step_spec){run_non_zero, BV_OPERANDS(&x, out)});
}

static bevel_status plan_compress(bv_planner *p, const bv_node *node, const bv_value *in,
                                  bv_value *out) {
    bv_value x = *in, indices;
    int axis;
    BV_TRY(bv_expect_type(p, &in[1], BV_BOOL));
    BV_TRY(bv_expect_dims(p, &in[1], 1, 1));
    if (!bv_find_attribute(node, "axis"))
        BV_TRY(bv_reshape(p, in, 1, &in->view.count, &x));
    BV_TRY(bv_read_axis(p, x.view.ndim, bv_int_attribute(node, "axis", 0), &axis));
    const bv_value mask = bv_sliced(&in[1], 0, 0, bv_min(in[1].view.count, x.view.shape[axis]), 1);
    BV_TRY(plan_non_zero(p, node, &mask, &indices));
    BV_TRY(bv_reshape(p, &indices, 1, &indices.view.shape[1], &indices));
    return bv_apply(
        p,
        &(bv_application){"Gather", BV_OPERANDS(&x, &indices), BV_ATTRIBUTES(BV_INT("axis", axis))},
        out);
}

/* ---- NonMaxSuppression ---- */

typedef struct box {
    float low[2], high[2], area;
} box;

/* Boxes side by side, so that the compiler tests them as vectors. */
enum { BATCH = 32 };
typedef struct box_batch {
    float low[2][BATCH], high[2][BATCH], area[BATCH];
} box_batch;

typedef struct suppression_plan {
    int64_t most; /* for each class */
    float most_overlap, least_score;
    bool has_least_score, is_centred;
    bv_slot heap, kept;
} suppression_plan;

static float smaller(float a, float b) { return a < b ? a : b; }
static float larger(float a, float b) { return a > b ? a : b; }

static box box_at(const float *given, bool is_centred) {
    box b;
    for (int d = 0; d < 2; d++) {
        b.low[d] = is_centred ? given[d] - given[2 + d] / 2 : smaller(given[d], given[2 + d]);
        b.high[d] = is_centred ? given[d] + given[2 + d] / 2 : larger(given[d], given[2 + d]);
    }
    b.area = (b.high[0] - b.low[0]) * (b.high[1] - b.low[1]);
    return b;
}

static void keep_box(box b, int64_t place, box_batch *kept) {
    box_batch *batch = &kept[place / BATCH];
    if (place % BATCH == 0)
        *batch = (box_batch){0};
    for (int d = 0; d < 2; d++) {
        batch->low[d][place % BATCH] = b.low[d];
        batch->high[d][place % BATCH] = b.high[d];
    }
    batch->area[place % BATCH] = b.area;
}

/* Most do not, since exporters move each class's boxes to a region of their own. */
static bool meets_any(box b, const box_batch *others) {
    int meets = 0;
    for (int i = 0; i < BATCH; i++)
        meets |= -(b.low[0] < others->high[0][i]) & -(others->low[0][i] < b.high[0]);
    return meets;
}

static bool overlaps_any(box b, const box_batch *others, float most_overlap) {
    int overlaps = 0;
    for (int i = 0; i < BATCH; i++) {
        float sides[2];
        BV_UNROLL
        for (int d = 0; d < 2; d++)
            sides[d] = smaller(b.high[d], others->high[d][i]) - larger(b.low[d], others->low[d][i]);
        const float common = sides[0] * sides[1];
        overlaps |= -(sides[0] > 0) & -(common > 0) &
                    -(common / (b.area + others->area[i] - common) > most_overlap);
    }
    return overlaps;
}

/* The places past `count` hold boxes without area. */
static bool is_suppressed(box b, const box_batch *kept, int64_t count, float most_overlap) {
    for (; count > 0; count -= BATCH, kept++)
        if (meets_any(b, kept) && overlaps_any(b, kept, most_overlap))
            return true;
    return false;
}

/* Writes the index of each box that it keeps to every third of `out`, and returns their number. */
static int64_t suppress(const suppression_plan *plan, const float *boxes, const float *scores,
                        int64_t size, void *scratch, int64_t *out) {
    bv_candidate *heap = bv_slot_at(scratch, plan->heap);
    box_batch *kept = bv_slot_at(scratch, plan->kept);
    int64_t left = 0, count = 0;
    /* In reverse, so that the best is on top. */
    for (int64_t i = 0; i < size; i++)
        if (!plan->has_least_score || scores[i] > plan->least_score)
            heap[left++] = (bv_candidate){~bv_rank_key(BV_F32, (const char *)&scores[i]), -i};
    for (int64_t i = left / 2 - 1; i >= 0; i--)
        bv_sift_down(heap, left, i, heap[i]);
    while (left-- > 0 && count < plan->most) {
        const int64_t index = -heap->index;
        bv_sift_down(heap, left, 0, heap[left]);
        const box b = box_at(boxes + 4 * index, plan->is_centred);
        if (is_suppressed(b, kept, count, plan->most_overlap))
            continue;
        keep_box(b, count, kept);
        out[3 * count++] = index;
    }
    return count;
}

static bevel_status run_suppression(bevel_context *context, const void *plan,
                                    const bv_view *operands, void *scratch) {
    const float *boxes = (const float *)operands[0].data, *scores = (const float *)operands[1].data;
    const int64_t classes = operands[1].shape[1], size = operands[1].shape[2];
    int64_t *out = (int64_t *)operands[2].data, count = 0;
    for (int64_t row = 0; row * size < operands[1].count; row++) {
        const int64_t end =
            count + suppress(plan, boxes + row / classes * size * 4, scores + row * size, size,
                             scratch, out + 3 * count + 2);
        for (; count < end; count++) {
            out[3 * count] = row / classes;
            out[3 * count + 1] = row % classes;
        }
    }
    *(int64_t *)operands[3].data = count;
    return BEVEL_OK;
}

static bevel_status plan_suppression(bv_planner *p, const bv_node *node, const bv_value *in,
                                     bv_value *out) {
    bevel_context *context = bv_context_of(p);
    const int64_t *shape = in[1].view.shape;
    double most_overlap = 0, least_score = 0;
    int64_t most = 0, scratch = 0, count = 0;
    BV_TRY(bv_expect_type(p, &in[0], BV_F32));
    BV_TRY(bv_expect_type(p, &in[1], BV_F32));
    BV_TRY(bv_expect_ndim(context, &in[1].view, 3, "[N, classes, boxes]"));
    BV_TRY(bv_expect_shape(context, &in->view, 3, (int64_t[]){shape[0], shape[2], 4},
                           "[N, boxes, 4]"));
    BV_TRY(read_count(p, &in[2], &most));
    BV_TRY(bv_read_number(p, &in[3], &most_overlap));
    BV_TRY(bv_read_number(p, &in[4], &least_score));
    suppression_plan plan = {bv_clamp(most, 0, shape[2]), (float)most_overlap, (float)least_score,
                             bv_is_given(&in[4]),
                             bv_int_attribute(node, "center_point_box", 0) != 0};
    const int64_t room = bv_product(bv_product(shape[0], shape[1]), plan.most);
    BV_TRY(bv_new_value(p, BV_I64, 2, (int64_t[]){room, 3}, NULL, out));
    if (room == 0)
        return BEVEL_OK;
    plan.heap = bv_reserve(&scratch, shape[2], sizeof(bv_candidate));
    plan.kept = bv_reserve(&scratch, bv_ceil_div(plan.most, BATCH), sizeof(box_batch));
    bv_value boxes, scores, counter;
    BV_TRY(bv_in_order(p, &in[0], NULL, &boxes));
    BV_TRY(bv_in_order(p, &in[1], NULL, &scores));
    BV_TRY(bv_new_value(p, BV_I64, 0, NULL, NULL, &counter));
    BV_TRY(bv_emit(p, &(bv_step_spec){run_suppression, BV_PLAN(plan), scratch,
                                      BV_OPERANDS(&boxes, &scores, out, &counter)}));
    BV_TRY(read_count(p, &counter, &count));
    *out = bv_sliced(out, 0, 0, count, 1);
    return BEVEL_OK;
}

const bv_node_kind bv_selection_nodes[] = {
    {"Compress", plan_compress, 2, 2, 1, "axis:int"},
    {"NonMaxSuppression", plan_suppression, 2, 5, 1, "center_point_box:int"},
    {"NonZero", plan_non_zero, 1, 1, 1},
    {0},
};
