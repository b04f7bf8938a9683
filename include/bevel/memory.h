/* Regions: memory for large tables, with a page policy, that is really resident when prefaulted.
 *
 * A call that gives BEVEL_ERROR_OS leaves the cause in errno. */
#ifndef BEVEL_MEMORY_H
#define BEVEL_MEMORY_H

#include "bevel/core.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Threads may share one, and it may outlive its context. */
typedef struct bevel_region bevel_region;

/* Huge pages are a wish: bevel_memory_report says what was granted. A region smaller than one gets
 * base pages under every policy. */
typedef enum bevel_page_policy {
    BEVEL_PAGES_AUTO = 0, /* huge where whole ones fit; a file is left to the system */
    BEVEL_PAGES_BASE = 1,
    BEVEL_PAGES_HUGE = 2, /* rounds up to whole ones, and a prefault merges base pages into them */
} bevel_page_policy;

typedef enum bevel_numa_policy {
    BEVEL_NUMA_DEFAULT = 0, /* the process's policy: as a rule, the node of the faulting thread */
    BEVEL_NUMA_INTERLEAVE = 1,
    BEVEL_NUMA_BIND = 2,
} bevel_numa_policy;

typedef struct bevel_region_options {
    size_t size;
    int32_t pages;        /* a bevel_page_policy */
    int32_t numa;         /* a bevel_numa_policy; not for files */
    const int32_t *nodes; /* NULL interleaves over all that the process may use */
    int32_t node_count;
    bool prefault;           /* make every page resident now, on the context's threads */
    bool pin;                /* prefault, and lock in RAM */
    bool shared;             /* with forked children, and with whoever attaches the descriptor */
    bool exclude_from_forks; /* a forked child must not touch the memory */
    bool exclude_from_dumps;
} bevel_region_options;

static inline bevel_region_options bevel_region_defaults(void) {
    bevel_region_options options = {BEVEL_SIZE_THROUGH(bevel_region_options, exclude_from_dumps),
                                    BEVEL_PAGES_AUTO,
                                    BEVEL_NUMA_DEFAULT,
                                    NULL,
                                    0,
                                    true,
                                    false,
                                    false,
                                    false,
                                    false};
    return options;
}

/* Zeroed memory, aligned to a page. `options` may be NULL, here and below. A request beyond what
 * the machine, the cgroup, the bound nodes or the lock limit has left gives BEVEL_ERROR_MEMORY
 * before any page is touched. On failure *region is NULL. */
BEVEL_API bevel_status bevel_region_create(bevel_context *context, int64_t bytes,
                                           const bevel_region_options *options,
                                           bevel_region **region);

/* Memory whose writes go to a file. One that is missing or empty is given `bytes` zeros and their
 * disk space; any other must have that size. Without prefault and pin it may be larger than RAM. */
BEVEL_API bevel_status bevel_region_map_file(bevel_context *context, const char *path,
                                             int64_t bytes, const bevel_region_options *options,
                                             bevel_region **region);

/* Maps the first `bytes` of another region's descriptor, as inherited or sent over a socket. The
 * caller still owns `descriptor`. */
BEVEL_API bevel_status bevel_region_attach(bevel_context *context, int descriptor, int64_t bytes,
                                           const bevel_region_options *options,
                                           bevel_region **region);

/* Takes NULL too, and keeps errno. */
BEVEL_API void bevel_region_destroy(bevel_region *region);

/* The first byte. */
BEVEL_API void *bevel_region_data(const bevel_region *region);
/* The size that was asked for. */
BEVEL_API int64_t bevel_region_bytes(const bevel_region *region);
/* What bevel_region_attach needs, or -1 if the memory is private. The region owns it, and it closes
 * on exec. */
BEVEL_API int bevel_region_descriptor(const bevel_region *region);

/* Returns once a file-backed region's writes are on disk. Other regions need nothing. */
BEVEL_API bevel_status bevel_region_flush(bevel_context *context, const bevel_region *region);

/* ---- Any memory ----
 * These work on the pages from a tensor's lowest address to its highest. */

/* Makes the pages resident and keeps their contents, even while other threads write to them.
 * `for_writing` needs writable memory. It gives each page of a private mapping a copy of its own,
 * and marks those of a shared file as changed. */
BEVEL_API bevel_status bevel_prefault(bevel_context *context, const bevel_tensor *tensor,
                                      bool for_writing);

/* The share of the pages that is in RAM, from 0 to 1. An empty tensor has 1. */
BEVEL_API bevel_status bevel_residency(bevel_context *context, const bevel_tensor *tensor,
                                       double *share);

/* Shares from 0 to 1. The system counts huge pages by mapping, so `huge` is exact for a whole
 * region and the mapping's average for a part of one. */
typedef struct bevel_memory_shares {
    double resident, huge, pinned;
} bevel_memory_shares;

/* Slower than bevel_residency: the system walks the page tables of other mappings too. */
BEVEL_API bevel_status bevel_memory_report(bevel_context *context, const bevel_tensor *tensor,
                                           bevel_memory_shares *shares);

/* The bytes that the machine and the cgroup have left without swapping; INT64_MAX if unknown. */
BEVEL_API int64_t bevel_memory_available(void);

#ifdef __cplusplus
}
#endif

#endif
