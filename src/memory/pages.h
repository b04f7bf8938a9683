/* What the system does with pages. Ranges begin on a page, and a result named for an error is 0 or
 * an errno value. */
#ifndef BEVEL_MEMORY_PAGES_H
#define BEVEL_MEMORY_PAGES_H

#include "bevel/memory.h"

typedef struct bv_pages {
    char *begin;
    int64_t bytes;
} bv_pages;

typedef int bv_error;

/* ---- pages.c ---- */

typedef enum bv_advice {
    BV_ADVISE_HUGE,
    BV_ADVISE_BASE,
    BV_ADVISE_COLLAPSE,
    BV_ADVISE_NO_FORK,
    BV_ADVISE_NO_DUMP,
    BV_ADVISE_POPULATE_READ,
    BV_ADVISE_POPULATE_WRITE,
    BV_ADVISE_DROP, /* of a file that is only read: its pages come back when they are touched */
} bv_advice;

bv_error bv_pages_advise(bv_pages pages, bv_advice advice);

/* Whether the two kinds of BV_ADVISE_POPULATE work here. */
bool bv_pages_can_populate(void);

/* Locks pages as they become resident, or failing that makes them so on this thread. */
bv_error bv_pages_lock(bv_pages pages);

bv_error bv_pages_resident(bv_pages pages, int64_t *bytes);
bv_error bv_pages_huge_and_locked(bv_pages pages, double *huge_bytes, double *locked_bytes);

/* A nameless file in memory, whose size nobody can change. */
bv_error bv_memory_file_create(int64_t bytes, int *descriptor);
bool bv_is_memory_file(int descriptor);

/* ---- numa.c ---- */

/* Sets the NUMA policy of pages that are not resident yet. */
bevel_status bv_place_on_nodes(bevel_context *context, bv_pages pages,
                               const bevel_region_options *options);

/* ---- prefault.c ---- */

/* Refuses `bytes` more than the machine or the cgroup has left. `hint` ends the message. */
bevel_status bv_check_memory(bevel_context *context, int64_t bytes, const char *hint);
/* Likewise for those of the pages that are not resident. */
bevel_status bv_check_missing(bevel_context *context, bv_pages pages);

/* Touches no byte outside [begin, begin + bytes), which need not be aligned. */
bevel_status bv_prefault(bevel_context *context, char *begin, int64_t bytes, bool for_writing);

/* ---- report.c ---- */

/* The whole pages that hold a range of bytes. */
bv_pages bv_pages_around(char *begin, int64_t bytes);

/* The bytes from a tensor's lowest address to its highest. */
bevel_status bv_tensor_extent(bevel_context *context, const bevel_tensor *tensor, char **begin,
                              int64_t *bytes);

/* No system has smaller pages. An emulator may report larger ones than those behind them, so steps
 * that must not miss a page are of this size. */
enum { BV_SMALLEST_PAGE = 4096 };

#endif
