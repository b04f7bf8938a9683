#include "memory/prefault.h"

#include <stdlib.h>

#include "memory/failures.h"

enum {
    /* Asking what is left costs more than faulting in this much. */
    LARGEST_UNCHECKED = 256 << 10,
    /* Short enough that a thread which wants to map memory does not wait long for the lock. */
    TASK_BYTES = 4 << 20,
};

bv_pages bv_pages_around(char *begin, int64_t bytes) {
    const int64_t page = bv_os_page_size(), lead = (int64_t)((uintptr_t)begin % page);
    return bytes ? (bv_pages){begin - lead, bv_round_up(lead + bytes, page)} : (bv_pages){begin, 0};
}

bevel_status bv_tensor_span(bevel_context *context, const bevel_tensor *tensor, char **begin,
                            int64_t *bytes) {
    bv_view view;
    BV_TRY(bv_view_of(context, tensor, "array", BV_ANY, &view));
    *begin = view.data;
    *bytes = view.count > 0 ? bv_type_size(view.type) : 0;
    for (int d = 0; d < view.ndim && view.count > 0; d++) {
        const int64_t reach = view.strides[d] * (view.shape[d] - 1);
        *begin += bv_min(reach, 0);
        *bytes += llabs(reach);
    }
    return BEVEL_OK;
}

int64_t bevel_memory_available(void) {
    return bv_min(bv_os_machine_memory(), bv_os_container_memory());
}

bevel_status bv_check_memory(bevel_context *context, int64_t bytes, const char *hint) {
    if (bytes <= LARGEST_UNCHECKED)
        return BEVEL_OK;
    const int64_t page_tables = bytes / bv_os_page_size() * (int64_t)sizeof(void *);
    const int64_t machine = bv_os_machine_memory(), cgroup = bv_os_container_memory();
    if (bytes + page_tables <= bv_min(machine, cgroup))
        return BEVEL_OK;
    return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                   "%" PRId64 " bytes and their page tables are needed, but the %s has %" PRId64
                   " available%s",
                   bytes, cgroup < machine ? "cgroup" : "machine", bv_min(machine, cgroup), hint);
}

bevel_status bv_check_missing(bevel_context *context, bv_pages pages) {
    int64_t resident;
    if (pages.bytes <= LARGEST_UNCHECKED)
        return BEVEL_OK;
    BV_TRY(bv_check_os(context, bv_os_resident_bytes(pages, &resident),
                       "ask which pages are resident", NULL));
    return bv_check_memory(context, pages.bytes - resident, "");
}

typedef struct prefault_job {
    char *begin;
    int64_t bytes;
    int64_t task_bytes, lead; /* tasks are aligned, so the first starts `lead` before `begin` */
    bool for_writing, populates;
    _Atomic bv_error error;
} prefault_job;

/* The exchange writes back what is there, so it loses no other thread's write. Unlike adding zero,
 * no compiler may turn it into a load. */
__attribute__((no_sanitize("address", "thread"))) static void touch(char *begin, int64_t bytes,
                                                                    bool for_writing) {
    for (int64_t at = 0; at < bytes;
         at += BV_SMALLEST_PAGE - (int64_t)((uintptr_t)(begin + at) % BV_SMALLEST_PAGE)) {
        volatile char *byte = begin + at;
        char seen = 0;
        if (!for_writing)
            (void)*byte;
        else
            while (!__atomic_compare_exchange_n(byte, &seen, seen, false, __ATOMIC_RELAXED,
                                                __ATOMIC_RELAXED))
                ;
    }
}

static void prefault_task(void *argument, int64_t task, int worker) {
    prefault_job *job = argument;
    const int64_t from = bv_max(task * job->task_bytes - job->lead, 0);
    const int64_t bytes = bv_min((task + 1) * job->task_bytes - job->lead, job->bytes) - from;
    if (!job->populates) {
        touch(job->begin + from, bytes, job->for_writing);
    } else if (!job->error) {
        const bv_error error =
            bv_os_advise(bv_pages_around(job->begin + from, bytes),
                         job->for_writing ? BV_ADVISE_POPULATE_WRITE : BV_ADVISE_POPULATE_READ);
        if (error)
            job->error = error;
    }
}

bevel_status bv_prefault(bevel_context *context, char *begin, int64_t bytes, bool for_writing) {
    if (bytes == 0)
        return BEVEL_OK;
    /* No two threads race to fill one huge page, or wait for the lock of one page table. */
    const int64_t task_bytes = bv_max(TASK_BYTES, bv_os_huge_page_size());
    prefault_job job = {.begin = begin,
                        .bytes = bytes,
                        .task_bytes = task_bytes,
                        .lead = (int64_t)((uintptr_t)begin % task_bytes),
                        .for_writing = for_writing,
                        .populates = bv_os_can_populate()};
    BV_TRY(bv_parallel_interruptible(context, bv_workers(context, bytes, TASK_BYTES),
                                     bv_ceil_div(job.lead + bytes, task_bytes), task_bytes,
                                     prefault_task, &job));
    const bv_error error = job.error;
    switch (error) {
    case 0:
        return BEVEL_OK;
    case ENOMEM:
        return BV_FAIL(context, BEVEL_ERROR_MEMORY,
                       "memory ran out while prefaulting %" PRId64 " bytes", bytes);
    case EINVAL:
        return BV_FAIL(context, BEVEL_ERROR_VALUE,
                       "the memory to prefault is not %s, or is a device's",
                       for_writing ? "writable" : "readable");
    case EFAULT:
        return bv_check_os(context, EIO,
                           "prefault a file that has shrunk, or whose disk is full or failing",
                           NULL);
    default:
        return bv_check_os(context, error, "prefault the memory", NULL);
    }
}

bevel_status bevel_prefault(bevel_context *context, const bevel_tensor *tensor, bool for_writing) {
    char *begin;
    int64_t bytes;
    BV_CALL(context);
    BV_TRY(bv_tensor_span(context, tensor, &begin, &bytes));
    BV_TRY(bv_check_missing(context, bv_pages_around(begin, bytes)));
    return bv_prefault(context, begin, bytes, for_writing);
}
