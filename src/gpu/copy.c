/* Copies on a device, and to and from it. */
#include <stdlib.h>

#include "core/copy.h"
#include "gpu/copy_layout.h"
#include "gpu/queue.h"
#include "gpu_sources/copy.h"

enum { FEW_DIMS = 4 };

static bevel_status upload(bevel_context *context, void *to, const void *host, int64_t bytes) {
    const bv_queue *q = bv_queue_of(context);
    BV_TRY(bv_refuse_capture(context, "it copies from the host"));
    return bytes == 0 ? BEVEL_OK
                      : bv_checked(context, q->gpu,
                                   q->gpu->driver->upload(q->gpu, q->stream, to, host, bytes));
}

bevel_status bv_gpu_stage(bevel_context *context, const void *host, int64_t bytes, void *pointer) {
    void *address, *pageable;
    /* The caller's memory may be pinned, and then a driver reads it only when its turn comes. */
    BV_TRY(bv_scratch_take(context, bytes, 1, &pageable));
    if (bytes > 0)
        memcpy(pageable, host, bytes);
    BV_TRY(bv_gpu_take(context, bytes, 1, &address));
    memcpy(pointer, &address, sizeof address);
    return upload(context, address, pageable, bytes);
}

bevel_status bv_gpu_zero(bevel_context *context, void *address, int64_t bytes) {
    const bv_queue *q = bv_queue_of(context);
    return bytes == 0 ? BEVEL_OK
                      : bv_checked(context, q->gpu,
                                   q->gpu->driver->zero(q->gpu, q->stream, address, bytes));
}

/* A GPU faults on a load that is not. */
static bool is_aligned(const bv_view *view) {
    return (uintptr_t)view->data % bv_type_size(view->type) == 0;
}

static void add_dimension(bv_copy_layout *layout, int *dims, int64_t size, int64_t from,
                          int64_t to) {
    const int last = *dims - 1;
    if (last >= 0 && from == layout->from_strides[last] * layout->sizes[last] &&
        to == layout->to_strides[last] * layout->sizes[last]) {
        layout->sizes[last] *= size;
    } else if (size > 1) {
        layout->sizes[*dims] = size;
        layout->from_strides[*dims] = from;
        layout->to_strides[(*dims)++] = to;
    }
}

/* In the order of `to` in memory, so that neighbouring threads write neighbouring elements. */
static int lay_out(const bv_view *from, const bv_view *to, bool by_bytes, bv_copy_layout *layout) {
    int dims = 0;
    *layout = (bv_copy_layout){0};
    for (int d = 0; d < BV_COPY_DIMS; d++)
        layout->sizes[d] = 1;
    if (by_bytes)
        add_dimension(layout, &dims, bv_type_size(to->type), 1, 1);
    for (unsigned left = (1U << to->ndim) - 1; left;) {
        int inner = __builtin_ctz(left);
        for (int d = inner; d < to->ndim; d++)
            if (left >> d & 1 && llabs(to->strides[d]) < llabs(to->strides[inner]))
                inner = d;
        add_dimension(layout, &dims, to->shape[inner], from->strides[inner], to->strides[inner]);
        left &= ~(1U << inner);
    }
    return dims;
}

/* Views of two types are both aligned. */
static bevel_status copy_directly(bevel_context *context, const bv_view *from, const bv_view *to) {
    const bv_queue *q = bv_queue_of(context);
    const int64_t bytes = to->count * bv_type_size(to->type);
    if (from->type == to->type && bv_is_dense(from) && bv_is_dense(to))
        return bv_checked(context, q->gpu,
                          q->gpu->driver->copy(q->gpu, q->stream, to->data, from->data, bytes));
    const bool by_bytes = !is_aligned(from) || !is_aligned(to);
    const int64_t count = by_bytes ? bytes : to->count;
    bv_copy_layout layout;
    const int dims = lay_out(from, to, by_bytes, &layout);
    return bv_gpu_launch(
        context, &(bv_launch){bv_copy_source,
                              "copy",
                              {{"DIMS", dims <= FEW_DIMS ? FEW_DIMS : BV_COPY_DIMS}},
                              .items = count,
                              .arguments = {
                                  bv_pointer(from->data), bv_integer(by_bytes ? BV_U8 : from->type),
                                  bv_pointer(to->data), bv_integer(by_bytes ? BV_U8 : to->type),
                                  bv_record(bv_copy_layout, &layout), bv_integer(count)}});
}

static bevel_status aligned_twin(bevel_context *context, const bv_view *view, bv_view *twin) {
    void *memory;
    BV_TRY(bv_gpu_take(context, view->count, bv_type_size(view->type), &memory));
    *twin = bv_dense_view(view, view->type, memory);
    return BEVEL_OK;
}

bevel_status bv_gpu_copy(bevel_context *context, const bv_view *from, const bv_view *to) {
    if (to->count == 0)
        return BEVEL_OK;
    bv_view source = *from, result;
    if (from->type != to->type && !is_aligned(from)) {
        BV_TRY(aligned_twin(context, from, &source));
        BV_TRY(copy_directly(context, from, &source));
    }
    if (from->type == to->type || is_aligned(to))
        return copy_directly(context, &source, to);
    BV_TRY(aligned_twin(context, to, &result));
    BV_TRY(copy_directly(context, &source, &result));
    return copy_directly(context, &result, to);
}

bevel_status bevel_copy(bevel_context *context, const bevel_tensor *from, const bevel_tensor *to) {
    bv_view source, target;
    const bool from_leads = from && bv_plain_device(from->device).type != BEVEL_DEVICE_CPU;
    BV_CALL(context);
    BV_TRY(bv_call_on(context, from_leads ? from : to, from_leads ? "from" : "to"));
    BV_TRY(bv_view_here_or_on_host(context, from, "from", BV_ANY, &source));
    BV_TRY(bv_view_here_or_on_host(context, to, "to", source.type, &target));
    BV_TRY(bv_expect_shape(context, &target, source.ndim, source.shape, "the shape of the source"));
    BV_TRY(bv_check_writable(context, &target));
    if (source.on_gpu == target.on_gpu) {
        BV_TRY(bv_set_apart(context, &source, &target));
        if (target.on_gpu)
            BV_TRY(bv_gpu_copy(context, &source, &target));
        else
            bv_copy(context, &source, &target);
        return bv_call_end(context);
    }
    void *input, *output;
    const int64_t bytes = source.count * bv_type_size(source.type);
    BV_TRY(bv_read(context, &source, source.type, &input));
    BV_TRY(bv_write(context, &target, target.type, &output));
    if (source.on_gpu) {
        BV_TRY(bv_gpu_fetch(context, input, bytes, output));
        return bv_call_end(context);
    }
    BV_TRY(upload(context, output, input, bytes));
    BV_TRY(bv_call_end(context));
    return bv_gpu_wait(context);
}
