#include "failures.h"

#include <errno.h>
#include <unistd.h>
#ifndef _WIN32
#include <sys/mman.h>
#endif

#include "core/scratch.h"
#include "os/pages.h"
#include "os/threads.h"
#include "system.h"

// NOLINTBEGIN(bugprone-reserved-identifier)
__typeof__(allocate_aligned) __real_allocate_aligned;
__typeof__(bv_os_start_thread) __real_bv_os_start_thread;
__typeof__(bv_scratch_take) __real_bv_scratch_take, __real_bv_scratch_take_zeroed;
__typeof__(bv_take_from) __real_bv_take_from;

void *__wrap_allocate_aligned(size_t bytes) {
    return fails(ALLOCATION, 0) ? NULL : __real_allocate_aligned(bytes);
}

/* Most pieces of a stack fit a block that is there, but any may be the one that needs another. */
static int64_t piece_bytes(need request, int64_t count, int64_t size, bool is_filled) {
    const int64_t bytes = bv_product(count, size);
    return fails(request, is_filled ? bytes : 0) ? INT64_C(1) << 40 : bytes;
}

bevel_status __wrap_bv_scratch_take(bevel_context *context, int64_t count, int64_t size, void *to) {
    return __real_bv_scratch_take(context, piece_bytes(SCRATCH, count, size, false), 1, to);
}

bevel_status __wrap_bv_scratch_take_zeroed(bevel_context *context, int64_t count, int64_t size,
                                           void *to) {
    return __real_bv_scratch_take_zeroed(context, piece_bytes(SCRATCH, count, size, true), 1, to);
}

bevel_status __wrap_bv_take_from(bevel_context *context, bv_scratch *stack, int64_t count,
                                 int64_t size, void *to) {
    return __real_bv_take_from(context, stack, piece_bytes(STACK, count, size, true), 1, to);
}

#ifdef _WIN32
__typeof__(bv_os_map) __real_bv_os_map;

bv_error __wrap_bv_os_map(bv_mapping_kind kind, int descriptor, int64_t bytes, bv_pages *pages) {
    return fails(MAPPING, 0) ? ENOMEM : __real_bv_os_map(kind, descriptor, bytes, pages);
}
#else
__typeof__(mmap) __real_mmap;

void *__wrap_mmap(void *address, size_t bytes, int protection, int flags, int file, off_t offset) {
    if (!fails(MAPPING, 0))
        return __real_mmap(address, bytes, protection, flags, file, offset);
    errno = ENOMEM;
    return MAP_FAILED;
}
#endif

bv_error __wrap_bv_os_start_thread(bv_thread *thread, void *(*start)(void *), void *argument) {
    return fails(THREAD, 0) ? EAGAIN : __real_bv_os_start_thread(thread, start, argument);
}
// NOLINTEND(bugprone-reserved-identifier)

int sum_of_free_descriptors(void) {
    int descriptors[4], sum = 0;
    for (int i = 0; i < BV_COUNT(descriptors); i++)
        sum += descriptors[i] = dup(STDERR_FILENO);
    for (int i = 0; i < BV_COUNT(descriptors); i++)
        close(descriptors[i]);
    return sum;
}
