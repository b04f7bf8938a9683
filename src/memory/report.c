/* What the pages of a tensor really are. */
#include <stdlib.h>

#include "memory/files.h"
#include "memory/pages.h"

bv_pages bv_pages_around(char *begin, int64_t bytes) {
    const int64_t page = (int64_t)bevel_page_size(), lead = (int64_t)((uintptr_t)begin % page);
    return bytes ? (bv_pages){begin - lead, bv_round_up(lead + bytes, page)} : (bv_pages){begin, 0};
}

bevel_status bv_tensor_extent(bevel_context *context, const bevel_tensor *tensor, char **begin,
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

static bevel_status measure_residency(bevel_context *context, const bevel_tensor *tensor,
                                      bv_pages *pages, double *share) {
    char *begin;
    int64_t bytes, resident;
    BV_TRY(bv_tensor_extent(context, tensor, &begin, &bytes));
    *pages = bv_pages_around(begin, bytes);
    const bv_error error = bv_pages_resident(*pages, &resident);
    if (error)
        return BV_FAIL_OS(context, error, "ask which pages are resident", NULL);
    *share = bytes > 0 ? (double)resident / (double)pages->bytes : 1;
    return BEVEL_OK;
}

bevel_status bevel_residency(bevel_context *context, const bevel_tensor *tensor, double *share) {
    bv_pages pages;
    BV_CALL(context);
    BV_TRY(bv_require(context, share, "share"));
    return measure_residency(context, tensor, &pages, share);
}

bevel_status bevel_memory_report(bevel_context *context, const bevel_tensor *tensor,
                                 bevel_memory_shares *shares) {
    bv_pages pages;
    double resident, huge = 0, locked = 0;
    BV_CALL(context);
    BV_TRY(bv_require(context, shares, "shares"));
    BV_TRY(measure_residency(context, tensor, &pages, &resident));
    const bv_error error = pages.bytes > 0 ? bv_pages_huge_and_locked(pages, &huge, &locked) : 0;
    if (error)
        return BV_FAIL_OS(context, error, "read the process's mappings", NULL);
    const double bytes = (double)bv_max(pages.bytes, 1);
    *shares = (bevel_memory_shares){resident, huge / bytes, locked / bytes};
    return BEVEL_OK;
}
