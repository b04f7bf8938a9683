/* Sequences of tensors. They exist only while planning, as lists of values, and so cost a run
 * nothing. No list changes what it holds, so one that appends to another can share its items. */
#include "network/nodes/indexing.h"

enum { MOST_ITEMS = BV_MOST_NODE_OPERANDS };

static bevel_status read_sequence(bv_planner *p, const bv_value *x, bv_sequence *sequence) {
    if (!bv_sequence_of(x))
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_TYPE, "'%.100s' is not a sequence",
                       x->view.name);
    *sequence = *bv_sequence_of(x);
    return BEVEL_OK;
}

/* Its items are all left out so far. */
static bevel_status new_list(bv_planner *p, int64_t count, int64_t room, bv_sequence *sequence) {
    if (count > MOST_ITEMS)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_OVERFLOW,
                       "a sequence would hold %" PRId64 " tensors, and the most is %d", count,
                       MOST_ITEMS);
    *sequence = (bv_sequence){.count = count, .room = bv_min(room, MOST_ITEMS)};
    BV_TRY(bv_count_planned(p, room));
    return bv_scratch_take_zeroed(bv_context_of(p), room, sizeof(bv_value), &sequence->items);
}

/* It may count from the end. `places` is how many there are. */
static bevel_status read_position(bv_planner *p, const bv_value *x, int64_t count, int64_t places,
                                  int64_t *position) {
    BV_TRY(bv_read_ints(p, x, 1, position, &(int){0}));
    if (*position < -count || *position >= places)
        return bv_refuse_index(bv_context_of(p), &x->view, *position, count);
    *position += *position < 0 ? count : 0;
    return BEVEL_OK;
}

static bevel_status plan_construct(bv_planner *p, const bv_node *node, const bv_value *in,
                                   bv_value *out) {
    bv_sequence sequence;
    BV_TRY(new_list(p, node->input_count, node->input_count, &sequence));
    for (int i = 0; i < node->input_count; i++)
        sequence.items[i] = in[i];
    return bv_sequence_value(p, sequence, out);
}

static bevel_status plan_split(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    const bool is_listed = bv_is_given(&in[1]) && in[1].view.ndim > 0;
    const bool squeezes = !bv_is_given(&in[1]) && !bv_int_attribute(node, "keepdims", 1);
    int axis;
    int64_t each = 1, *sizes = &each, start = 0;
    BV_TRY(bv_read_axis(p, in->view.ndim, bv_int_attribute(node, "axis", 0), &axis));
    const int most = is_listed ? (int)bv_min(in[1].view.count, MOST_ITEMS) : 1;
    if (is_listed)
        BV_TRY(bv_scratch_take(bv_context_of(p), most, sizeof *sizes, &sizes));
    BV_TRY(bv_read_ints(p, &in[1], most, sizes, &(int){0}));
    const int64_t size = in->view.shape[axis];
    const int64_t count = is_listed ? most : bv_ceil_div(size, bv_clamp(each, 1, bv_max(size, 1)));
    bv_sequence sequence;
    BV_TRY(new_list(p, count, count, &sequence));
    bool fits = each > 0;
    for (int64_t i = 0; i < count && fits; i++) {
        const int64_t part = is_listed ? sizes[i] : bv_min(each, size - start);
        if ((fits = part >= 0 && part <= size - start)) {
            sequence.items[i] = bv_sliced(in, axis, start, part, 1);
            start += part;
        }
    }
    if (!fits || start != size)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE,
                       "the parts do not add up to the size %" PRId64 " of '%.100s'", size,
                       in->view.name);
    for (int64_t i = 0; i < count && squeezes; i++)
        bv_drop_axes(&sequence.items[i].view, 1U << axis);
    return bv_sequence_value(p, sequence, out);
}

static bevel_status plan_insert(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bv_sequence from, to;
    BV_TRY(read_sequence(p, in, &from));
    int64_t position = from.count;
    BV_TRY(read_position(p, &in[2], from.count, from.count + 1, &position));
    if (position == from.count && from.count < from.room && !bv_is_given(&from.items[position])) {
        to = (bv_sequence){from.items, from.count + 1, from.room};
    } else {
        BV_TRY(new_list(p, from.count + 1, 2 * from.count + 1, &to));
        for (int64_t i = 0; i < from.count; i++)
            to.items[i + (i >= position)] = from.items[i];
    }
    to.items[position] = in[1];
    return bv_sequence_value(p, to, out);
}

static bevel_status plan_erase(bv_planner *p, const bv_node *node, const bv_value *in,
                               bv_value *out) {
    bv_sequence from, to;
    int64_t position = -1;
    BV_TRY(read_sequence(p, in, &from));
    BV_TRY(read_position(p, &in[1], from.count, from.count, &position));
    BV_TRY(new_list(p, from.count - 1, from.count - 1, &to));
    for (int64_t i = 0; i < to.count; i++)
        to.items[i] = from.items[i + (i >= position)];
    return bv_sequence_value(p, to, out);
}

static bevel_status plan_at(bv_planner *p, const bv_node *node, const bv_value *in, bv_value *out) {
    bv_sequence sequence;
    int64_t position = INT64_MAX;
    BV_TRY(read_sequence(p, in, &sequence));
    BV_TRY(read_position(p, &in[1], sequence.count, sequence.count, &position));
    *out = sequence.items[position];
    return BEVEL_OK;
}

static bevel_status plan_length(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    bv_sequence sequence;
    BV_TRY(read_sequence(p, in, &sequence));
    return bv_known_value(p, BV_I64, 0, NULL, &sequence.count, out);
}

static bevel_status plan_concat(bv_planner *p, const bv_node *node, const bv_value *in,
                                bv_value *out) {
    const int64_t axis = bv_int_attribute(node, "axis", 0);
    bv_sequence from, parts;
    const bv_value **operands;
    bv_value axes;
    BV_TRY(read_sequence(p, in, &from));
    if (from.count == 0)
        return BV_FAIL(bv_context_of(p), BEVEL_ERROR_VALUE, "'%.100s' is empty", in->view.name);
    BV_TRY(new_list(p, from.count, from.count, &parts));
    BV_TRY(bv_scratch_take(bv_context_of(p), from.count, sizeof(bv_value *), &operands));
    BV_TRY(bv_known_value(p, BV_I64, 0, NULL, &axis, &axes));
    for (int64_t i = 0; i < from.count; i++) {
        bv_value *part = &parts.items[i];
        *part = from.items[i];
        operands[i] = part;
        if (bv_int_attribute(node, "new_axis", 0))
            BV_TRY(bv_apply(p, &(bv_application){"Unsqueeze", BV_OPERANDS(part, &axes)}, part));
    }
    return bv_apply(
        p,
        &(bv_application){"Concat", (int)from.count, operands, BV_ATTRIBUTES(BV_INT("axis", axis))},
        out);
}

const bv_node_kind bv_sequences_nodes[] = {
    {"ConcatFromSequence", plan_concat, 1, 1, 1, "axis:int! new_axis:int", .sequence_inputs = 1},
    {"SequenceAt", plan_at, 2, 2, 1, .sequence_inputs = 1},
    {"SequenceConstruct", plan_construct, 1, BV_MANY, 1},
    {"SequenceEmpty", plan_construct, 0, 0, 1, "dtype:int"},
    {"SequenceErase", plan_erase, 1, 2, 1, .sequence_inputs = 1},
    {"SequenceInsert", plan_insert, 2, 3, 1, .sequence_inputs = 1},
    {"SequenceLength", plan_length, 1, 1, 1, .sequence_inputs = 1},
    {"SplitToSequence", plan_split, 1, 2, 1, "axis:int keepdims:int"},
    {0},
};
