/* State that the host shares with graphs. Nothing says when a graph is gone, so it is never freed.
 */
#include <stdlib.h>

#include "gpu/queue.h"
#include "os/files.h"
#include "os/pages.h"

enum { PAGE_BYTES = 64 << 10, PAGE_CELLS = PAGE_BYTES / BV_CELL_BYTES };

typedef struct bv_cell_page {
    struct bv_cell_page *earlier;
    bevel_buffer buffer;
    int used;
    bv_cell cells[PAGE_CELLS];
} bv_cell_page;

static bv_outcome add_page(bv_gpu *gpu) {
    bv_cell_page *page = malloc(sizeof *page);
    bv_pages pages;
    if (!page || bv_os_map(BV_MAP_ZEROS, BV_NO_DESCRIPTOR, PAGE_BYTES, &pages)) {
        free(page);
        return bv_no_host_memory();
    }
    memset(pages.begin, 0, PAGE_BYTES); /* so that none faults under the driver's lock */
    page->earlier = gpu->cells;
    page->used = 0;
    page->buffer = (bevel_buffer){gpu, BEVEL_MEMORY_HOST_MAPPED, PAGE_BYTES, .data = pages.begin};
    const bv_outcome outcome = gpu->driver->allocate(&page->buffer);
    if (outcome.failed) {
        bv_os_unmap(pages);
        free(page);
    } else {
        gpu->cells = page;
    }
    return outcome;
}

static bv_outcome take_cell(bv_gpu *gpu, const bv_cell **cell) {
    if (!gpu->cells || gpu->cells->used == PAGE_CELLS)
        BV_PASS_ON(add_page(gpu));
    bv_cell_page *page = gpu->cells;
    const int64_t at = (int64_t)page->used * BV_CELL_BYTES;
    page->cells[page->used] =
        (bv_cell){gpu, page->buffer.data + at, page->buffer.device_address + at};
    *cell = &page->cells[page->used++];
    return BV_DONE;
}

bevel_status bv_gpu_new_cell(bevel_context *context, const bv_cell **cell) {
    bv_gpu *gpu = bv_queue_of(context)->gpu;
    if (!gpu->info.has_host_mapped)
        return BV_FAIL(context, BEVEL_ERROR_DEVICE,
                       "%s has no host-mapped memory, which a captured call needs",
                       bv_name_of(gpu->device).text);
    bv_os_lock(&gpu->lock);
    const bv_outcome outcome = take_cell(gpu, cell);
    bv_os_unlock(&gpu->lock);
    return bv_checked(context, gpu, outcome);
}

/* A device that cannot be waited for fails its next call too, which can say so. */
bool bv_settle_cell(const bv_cell *cell) {
    if (bv_is_inherited(cell->gpu))
        return false;
    cell->gpu->driver->wait_for_device(cell->gpu);
    return true;
}

bool bv_gpu_owns_cell(const bevel_context *context, const bv_cell *cell) {
    return cell->gpu == bv_queue_of(context)->gpu;
}
