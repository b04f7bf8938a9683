#include "core/call.h"

#include <stdlib.h>

#include "core/context.h"
#include "core/copy.h"

void bv_call_enter(bevel_context *context, bv_call *call) {
    call->context = context;
    call->caller = context->call;
    call->scratch_mark = bv_scratch_mark(context);
    call->gpu = NULL;
    call->leader = NULL;
    call->borrowed_count = call->staged_count = 0;
    context->call = call;
    context->message[0] = '\0';
}

void bv_call_leave(bv_call *call) {
    call->context->call = call->caller;
    if (call->gpu)
        call->gpu->leave(call->context, call->gpu);
    bv_scratch_rewind(call->context, call->scratch_mark);
    if (!call->caller)
        bv_settle_stack(&call->context->scratch);
}

static bevel_status copy(bevel_context *context, const bv_view *from, const bv_view *to) {
    if (from->on_gpu)
        return context->call->gpu->copy(context, from, to);
    bv_copy(context, from, to);
    return BEVEL_OK;
}

bevel_status bv_call_end(bevel_context *context) {
    const bv_call *call = context->call;
    for (int i = 0; i < call->staged_count; i++)
        BV_TRY(copy(context, &call->staged[i].buffer, &call->staged[i].destination));
    return BEVEL_OK;
}

struct bv_address_range bv_range_of(const bv_view *view) {
    const uintptr_t first = (uintptr_t)view->data;
    if (view->count == 0)
        return (struct bv_address_range){0, 0};
    int64_t before = 0, after = bv_type_size(view->type);
    for (int d = 0; d < view->ndim; d++) {
        const int64_t reach = view->strides[d] * (view->shape[d] - 1);
        before += bv_min(reach, 0);
        after += bv_max(reach, 0);
    }
    return (struct bv_address_range){first + before, first + after};
}

void bv_read_in_place(bevel_context *context, const bv_view *view) {
    bv_call *call = context->call;
    struct bv_address_range range = bv_range_of(view);
    if (call->borrowed_count == BV_MOST_OPERANDS) /* then assume that any output overlaps */
        call->borrowed[0] = (struct bv_address_range){0, UINTPTR_MAX};
    else
        call->borrowed[call->borrowed_count++] = range;
}

static bevel_status borrow(bevel_context *context, const bv_view *view, void *pointer) {
    bv_read_in_place(context, view);
    memcpy(pointer, &view->data, sizeof view->data);
    return BEVEL_OK;
}

static bool ranges_meet(struct bv_address_range a, struct bv_address_range b) {
    return a.begin < b.end && b.begin < a.end;
}

bool bv_overlap(const bv_view *a, const bv_view *b) {
    return ranges_meet(bv_range_of(a), bv_range_of(b));
}

static bool overlaps_borrowed(const bv_call *call, const bv_view *view) {
    const struct bv_address_range range = bv_range_of(view);
    for (int i = 0; i < call->borrowed_count; i++)
        if (ranges_meet(range, call->borrowed[i]))
            return true;
    return false;
}

/* Each stride must step past all that the smaller ones reach, as in any sliced or transposed array.
 */
static bool may_repeat_elements(const bv_view *view) {
    for (int d = 0; d < view->ndim && view->count > 0; d++) {
        int64_t reach = 0;
        for (int other = 0; other < view->ndim; other++)
            if (other != d && llabs(view->strides[other]) <= llabs(view->strides[d]))
                reach += llabs(view->strides[other]) * (view->shape[other] - 1);
        if (view->shape[d] > 1 && llabs(view->strides[d]) <= reach)
            return true;
    }
    return false;
}

bevel_status bv_check_writable(bevel_context *context, const bv_view *view) {
    if (!may_repeat_elements(view))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_VALUE,
                   "%s has strides that make its elements overlap, as in a broadcast view",
                   view->name);
}

static bevel_status take_buffer(bevel_context *context, const bv_view *like, bv_type type,
                                bv_view *buffer, void *pointer) {
    void *memory;
    BV_TRY((like->on_gpu ? context->call->gpu->take
                         : bv_scratch_take)(context, like->count, bv_type_size(type), &memory));
    *buffer = bv_dense_view(like, type, memory);
    memcpy(pointer, &memory, sizeof memory);
    return BEVEL_OK;
}

bevel_status bv_read(bevel_context *context, const bv_view *view, bv_type type, void *pointer) {
    if (view->type == type && bv_is_dense(view))
        return borrow(context, view, pointer);
    bv_view buffer;
    BV_TRY(take_buffer(context, view, type, &buffer, pointer));
    return copy(context, view, &buffer);
}

bevel_status bv_read_floats(bevel_context *context, const bevel_tensor *tensor, const char *name,
                            int ndim, const int64_t *shape, const char *meaning,
                            const float **floats) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, name, BV_FLOATS, &view));
    BV_TRY(bv_expect_shape(context, &view, ndim, shape, meaning));
    return bv_read(context, &view, BV_F32, floats);
}

bevel_status bv_set_apart(bevel_context *context, bv_view *input, const bv_view *written) {
    if (!bv_overlap(input, written))
        return BEVEL_OK;
    const bv_view original = *input;
    void *data;
    BV_TRY(take_buffer(context, &original, original.type, input, &data));
    return copy(context, &original, input);
}

bevel_status bv_write(bevel_context *context, const bv_view *view, bv_type type, void *pointer) {
    if (view->type == type && bv_is_dense(view) && !overlaps_borrowed(context->call, view))
        return borrow(context, view, pointer);
    return bv_write_later(context, view, type, pointer);
}

bevel_status bv_write_later(bevel_context *context, const bv_view *view, bv_type type,
                            void *pointer) {
    bv_call *call = context->call;
    BV_TRY(bv_check_writable(context, view));
    struct bv_staged_output *staged = &call->staged[call->staged_count++];
    staged->destination = *view;
    return take_buffer(context, view, type, &staged->buffer, pointer);
}

bevel_status bv_write_in_place(bevel_context *context, bv_view *view) {
    void *data;
    if (!overlaps_borrowed(context->call, view) && !may_repeat_elements(view))
        return borrow(context, view, &data);
    BV_TRY(bv_write_later(context, view, view->type, &data));
    *view = bv_dense_view(view, view->type, data);
    return BEVEL_OK;
}
