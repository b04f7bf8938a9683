/* Virtual memory. */
#pragma once

#include "os/error.h"

/* A range that begins on a page. */
typedef struct bv_pages {
    char *begin;
    int64_t bytes;
} bv_pages;

/* No system has smaller pages. An emulator may report larger ones than those behind them, so steps
 * that must not miss a page are of this size. */
enum { BV_SMALLEST_PAGE = 4096 };

int64_t bv_os_page_size(void);
/* 0 where this process can have none. */
int64_t bv_os_huge_page_size(void);

/* From the heap: aligned to 64 bytes, and on transparent huge pages if it is large. */
void *bv_os_allocate(size_t bytes);
void bv_os_release(void *memory);

/* ---- Mappings ---- */

typedef enum bv_mapping_kind {
    BV_MAP_ADDRESSES, /* a reservation, which cannot be touched */
    BV_MAP_ZEROS,
    /* The rest are of a descriptor. */
    BV_MAP_SHARED,
    BV_MAP_READ_ONLY,
    BV_MAP_COPY_ON_WRITE, /* without a commit charge, so it may exceed RAM */
} bv_mapping_kind;

bv_error bv_os_map(bv_mapping_kind kind, int descriptor, int64_t bytes, bv_pages *pages);
/* Likewise, but fit for huge pages. `reserved` holds `pages`, and is the one to unmap. Windows
 * gives huge pages only with the mapping, and resident at once: `takes_now` asks for that. */
bv_error bv_os_map_large(bv_mapping_kind kind, int descriptor, int64_t bytes, bool takes_now,
                         bv_pages *pages, bv_pages *reserved);
void bv_os_unmap(bv_pages pages);
/* Returns once a shared file's pages are on disk. */
bv_error bv_os_flush_pages(bv_pages pages, int descriptor);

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

/* ENOSYS where the system has no such thing. */
bv_error bv_os_advise(bv_pages pages, bv_advice advice);
/* Whether the two kinds of BV_ADVISE_POPULATE work here. */
bool bv_os_can_populate(void);

/* Locks pages as they become resident, or failing that makes them so on this thread. */
bv_error bv_os_lock_pages(bv_pages pages);
/* The bytes that the process may lock, or INT64_MAX. */
int64_t bv_os_lock_limit(void);

/* ---- What is in RAM ---- */

/* Of a file whose cached pages the system hides, only those count that this process has mapped. */
bv_error bv_os_resident_bytes(bv_pages pages, int64_t *bytes);
bv_error bv_os_huge_and_locked_bytes(bv_pages pages, double *huge, double *locked);

/* Bytes that can be had without swapping, or INT64_MAX where no limit is known. */
int64_t bv_os_machine_memory(void);
int64_t bv_os_container_memory(void);
int64_t bv_os_node_memory(int node);

/* ---- NUMA ---- */

enum { BV_MOST_NUMA_NODES = 1024 };

typedef struct bv_numa_nodes {
    uint64_t words[BV_MOST_NUMA_NODES / 64];
} bv_numa_nodes;

/* Where NUMA is absent or forbidden there is only node 0, and any policy is met. */
bv_error bv_os_allowed_nodes(bv_numa_nodes *nodes);
/* Binds pages that are not resident yet to the nodes, or else interleaves them. */
bv_error bv_os_place_pages(bv_pages pages, bool binds, const bv_numa_nodes *nodes);
