#include "os/pages.h"

#include <mach/mach.h>
#include <sys/mman.h>
#include <sys/param.h>

int64_t bv_os_huge_page_size(void) { return 0; }

bv_error bv_os_advise(bv_pages pages, bv_advice advice) {
    switch (advice) {
    case BV_ADVISE_BASE:
        return 0;
    case BV_ADVISE_NO_FORK:
        return minherit(pages.begin, pages.bytes, VM_INHERIT_NONE) == 0 ? 0 : errno;
    case BV_ADVISE_DROP:
        return madvise(pages.begin, pages.bytes, MADV_DONTNEED) == 0 ? 0 : errno;
    default:
        return ENOSYS;
    }
}

bool bv_os_can_populate(void) { return false; }

bv_error bv_os_lock_pages(bv_pages pages) {
    return mlock(pages.begin, pages.bytes) == 0 ? 0 : errno == EAGAIN ? ENOMEM : errno;
}

bv_error bv_os_resident_bytes(bv_pages pages, int64_t *bytes) {
    char flags[8192];
    const int64_t page = bv_os_page_size(), step = (int64_t)sizeof flags * page;
    *bytes = 0;
    for (int64_t done = 0; done < pages.bytes; done += step) {
        const int64_t length = MIN(step, pages.bytes - done);
        if (mincore(pages.begin + done, length, flags) != 0)
            return errno;
        for (int64_t i = 0; i < length / page; i++)
            *bytes += flags[i] & MINCORE_INCORE ? page : 0;
    }
    return 0;
}

bv_error bv_os_huge_and_locked_bytes(bv_pages pages, double *huge, double *locked) {
    const vm_address_t first = (vm_address_t)pages.begin, last = first + pages.bytes;
    *huge = *locked = 0;
    vm_size_t size;
    for (vm_address_t at = first; at < last; at += size) { /* the call moves `at` to a start */
        vm_region_basic_info_data_64_t region;
        mach_msg_type_number_t count = VM_REGION_BASIC_INFO_COUNT_64;
        mach_port_t unused;
        if (vm_region_64(mach_task_self(), &at, &size, VM_REGION_BASIC_INFO_64,
                         (vm_region_info_t)&region, &count, &unused) != KERN_SUCCESS)
            return EFAULT;
        if (region.user_wired_count > 0 && at < last)
            *locked += (double)(MIN(at + size, last) - MAX(at, first));
    }
    return 0;
}

/* Free pages, cached files, and what programs have marked as purgeable. */
int64_t bv_os_machine_memory(void) {
    vm_statistics64_data_t pages;
    mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
    const host_t host = mach_host_self();
    const kern_return_t result =
        host_statistics64(host, HOST_VM_INFO64, (host_info64_t)&pages, &count);
    mach_port_deallocate(mach_task_self(), host);
    if (result != KERN_SUCCESS)
        return INT64_MAX;
    const int64_t unused = (int64_t)pages.free_count - pages.speculative_count;
    return (unused + pages.external_page_count + pages.purgeable_count) *
           (int64_t)vm_kernel_page_size;
}

bv_error bv_os_allowed_nodes(bv_numa_nodes *nodes) {
    *nodes = (bv_numa_nodes){{1}};
    return 0;
}
