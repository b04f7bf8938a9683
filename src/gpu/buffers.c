/* Device, host-mapped and managed memory, and the map from addresses back to buffers. */
#include <search.h>

#include "gpu/queue.h"
#include "os/fork.h"

static void *buffer_tree; /* under the process lock */

/* Buffers do not overlap, so a probe of one byte is equal to just the buffer that holds it. */
static int compare_ranges(const void *first, const void *second) {
    const bevel_buffer *a = first, *b = second;
    return ((uintptr_t)a->data >= (uintptr_t)b->data + b->bytes) -
           ((uintptr_t)b->data >= (uintptr_t)a->data + a->bytes);
}

const bevel_buffer *bv_buffer_at(const void *address) {
    const bevel_buffer probe = {.data = (char *)address, .bytes = 1};
    bv_lock_process();
    bevel_buffer *const *node = tfind(&probe, &buffer_tree, compare_ranges);
    const bevel_buffer *buffer = node ? *node : NULL;
    bv_unlock_process();
    return buffer;
}

bool bv_gpu_can_reach(const bevel_context *context, const void *a, const void *b) {
    return context->call->gpu->device.type != BEVEL_DEVICE_OPENCL ||
           bv_buffer_at(a) == bv_buffer_at(b);
}

static bv_outcome allocate(bevel_buffer *buffer) {
    BV_PASS_ON(buffer->gpu->driver->allocate(buffer));
    bv_lock_process();
    const bool is_listed = tsearch(buffer, &buffer_tree, compare_ranges) != NULL;
    bv_unlock_process();
    if (is_listed)
        return BV_DONE;
    buffer->gpu->driver->release(buffer);
    return bv_no_host_memory();
}

bevel_status bv_buffer_create(bevel_context *context, bv_gpu *gpu, bevel_memory_kind kind,
                              int64_t bytes, bevel_region *region, bevel_buffer **created) {
    bevel_buffer *buffer;
    BV_TRY(bv_allocate(context, sizeof *buffer, &buffer));
    *buffer = (bevel_buffer){.gpu = gpu,
                             .kind = kind,
                             .bytes = bv_max(bytes, 1), /* drivers refuse 0 */
                             .data = bevel_region_data(region),
                             .region = region,
                             .allocator = context->allocator};
    const bv_outcome outcome = allocate(buffer);
    if (outcome.failed)
        context->allocator.release(context->allocator.user, buffer);
    else
        *created = buffer;
    if (outcome.out_of_memory)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY, "%s: %s cannot give %" PRId64 " bytes: %s",
                       bv_name_of(gpu->device).text, outcome.failed, bytes, outcome.words);
    return bv_checked(context, gpu, outcome);
}

void bevel_buffer_destroy(bevel_buffer *buffer) {
    if (!buffer)
        return;
    bv_lock_process();
    tdelete(buffer, &buffer_tree, compare_ranges);
    bv_unlock_process();
    /* If the driver will not let go of mapped pages, the device may still write to them. */
    if (bv_is_inherited(buffer->gpu) || !buffer->gpu->driver->release(buffer).failed)
        bevel_region_destroy(buffer->region);
    buffer->allocator.release(buffer->allocator.user, buffer);
}

void *bevel_buffer_data(const bevel_buffer *buffer) { return buffer ? buffer->data : NULL; }

/* A driver that registers pages faults the missing ones in one by one, under a lock that stalls
 * every other user of the device. */
static bevel_status create_host_mapped(bevel_context *context, bv_gpu *gpu, int64_t bytes,
                                       const bevel_region_options *given, bevel_buffer **buffer) {
    bevel_region_options options = bevel_region_defaults();
    bevel_region *region;
    BV_TRY(bv_read_options(context, given, "options", &options));
    options.prefault = true;
    BV_TRY(bevel_region_create(context, bv_max(bytes, 1), &options, &region));
    const bevel_status status =
        bv_buffer_create(context, gpu, BEVEL_MEMORY_HOST_MAPPED, bytes, region, buffer);
    if (status != BEVEL_OK)
        bevel_region_destroy(region);
    return status;
}

/* A driver grants far more managed memory than exists, and then thrashes or kills the process. The
 * zeros are written by the device, so that the next request sees what this one took. */
static bevel_status create_managed(bevel_context *context, bv_gpu *gpu, int64_t bytes,
                                   bevel_buffer **created) {
    int64_t free_bytes;
    BV_TRY(bv_refuse_capture(context, "it waits for the device"));
    BV_TRY(bv_checked(context, gpu, gpu->driver->free_memory(gpu, &free_bytes)));
    if (bytes > free_bytes)
        return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                       "%" PRId64 " bytes of managed memory are more than the %" PRId64
                       " that %s has free: use host-mapped memory",
                       bytes, free_bytes, bv_name_of(gpu->device).text);
    bevel_buffer *buffer;
    BV_TRY(bv_buffer_create(context, gpu, BEVEL_MEMORY_MANAGED, bytes, NULL, &buffer));
    void *stream = bv_queue_of(context)->stream;
    bv_outcome outcome = gpu->driver->zero(gpu, stream, buffer->data, buffer->bytes);
    if (!outcome.failed)
        outcome = gpu->driver->wait(gpu, stream);
    if (outcome.failed)
        bevel_buffer_destroy(buffer);
    else
        *created = buffer;
    return bv_checked(context, gpu, outcome);
}

bevel_status bevel_buffer_create(bevel_context *context, bevel_device device,
                                 bevel_memory_kind kind, int64_t bytes,
                                 const bevel_region_options *options, bevel_buffer **buffer) {
    if (buffer)
        *buffer = NULL;
    BV_CALL(context);
    BV_TRY(bv_require(context, buffer, "buffer"));
    if ((unsigned)kind > BEVEL_MEMORY_MANAGED)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "kind is %d, expected a bevel_memory_kind",
                       (int)kind);
    if (bytes < 0 || bytes > BV_MAX_BYTES)
        return BV_FAIL(context, bytes < 0 ? BEVEL_ERROR_VALUE : BEVEL_ERROR_MEMORY,
                       "bytes is %" PRId64 ", expected 0 to 2^60", bytes);
    BV_TRY(bv_gpu_enter(context, device));
    if (!bv_on_gpu(context))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "device is the CPU, expected a GPU");
    bv_gpu *gpu = bv_queue_of(context)->gpu;
    if (kind == BEVEL_MEMORY_DEVICE)
        return bv_buffer_create(context, gpu, kind, bytes, NULL, buffer);
    const bool is_managed = kind == BEVEL_MEMORY_MANAGED;
    if (!(is_managed ? gpu->info.has_managed : gpu->info.has_host_mapped))
        return BV_FAIL(context, BEVEL_ERROR_DEVICE, "%s has no %s memory",
                       bv_name_of(gpu->device).text, is_managed ? "managed" : "host-mapped");
    return is_managed ? create_managed(context, gpu, bytes, buffer)
                      : create_host_mapped(context, gpu, bytes, options, buffer);
}

typedef struct managed_range {
    bv_gpu *gpu; /* NULL if it is empty */
    char *begin;
    int64_t bytes;
    bool for_host;
} managed_range;

static bevel_status find_managed(bevel_context *context, const bevel_tensor *tensor,
                                 bevel_device place, managed_range *found) {
    bv_view view;
    *found = (managed_range){0};
    BV_TRY(bv_call_on(context, tensor, "tensor"));
    BV_TRY(bv_view_of(context, tensor, "tensor", BV_ANY, &view));
    if (view.count == 0)
        return BEVEL_OK;
    const struct bv_address_range range = bv_range_of(&view);
    const bevel_buffer *buffer = bv_buffer_at(view.data);
    if (!buffer || buffer->kind != BEVEL_MEMORY_MANAGED || range.begin < (uintptr_t)buffer->data ||
        range.end > (uintptr_t)buffer->data + buffer->bytes)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "the tensor is not in Bevel's managed memory");
    place = bv_plain_device(place);
    if (place.type != BEVEL_DEVICE_CPU && !bv_same_device(place, buffer->gpu->device))
        return BV_FAIL(context, BEVEL_ERROR_DEVICE, "the place is %s, expected the CPU or %s",
                       bv_name_of(place).text, bv_name_of(buffer->gpu->device).text);
    *found = (managed_range){buffer->gpu, buffer->data + (range.begin - (uintptr_t)buffer->data),
                             (int64_t)(range.end - range.begin), place.type == BEVEL_DEVICE_CPU};
    return bv_gpu_enter(context, buffer->gpu->device);
}

bevel_status bevel_managed_advise(bevel_context *context, const bevel_tensor *tensor,
                                  bevel_advice advice, bevel_device place) {
    managed_range r;
    BV_CALL(context);
    BV_TRY(find_managed(context, tensor, place, &r));
    if (advice < BEVEL_ADVISE_READ_MOSTLY || advice > BEVEL_ADVISE_NOT_ACCESSED_BY)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "advice is %d, expected a bevel_advice",
                       (int)advice);
    if (!r.gpu)
        return BEVEL_OK;
    return bv_checked(context, r.gpu,
                      r.gpu->driver->advise(r.gpu, r.begin, r.bytes, (int)advice, r.for_host));
}

bevel_status bevel_managed_prefetch(bevel_context *context, const bevel_tensor *tensor,
                                    bevel_device place) {
    managed_range r;
    BV_CALL(context);
    BV_TRY(find_managed(context, tensor, place, &r));
    if (!r.gpu)
        return BEVEL_OK;
    BV_TRY(bv_refuse_capture(context, "a graph holds no prefetch"));
    return bv_checked(
        context, r.gpu,
        r.gpu->driver->prefetch(r.gpu, bv_queue_of(context)->stream, r.begin, r.bytes, r.for_host));
}
