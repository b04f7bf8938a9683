/* What the pages of a tensor really are. */
#include "memory/failures.h"
#include "memory/prefault.h"

static bevel_status measure_residency(bevel_context *context, const bevel_tensor *tensor,
                                      bv_pages *pages, double *share) {
    char *begin;
    int64_t bytes, resident;
    BV_TRY(bv_tensor_span(context, tensor, &begin, &bytes));
    *pages = bv_pages_around(begin, bytes);
    BV_TRY(bv_check_os(context, bv_os_resident_bytes(*pages, &resident),
                       "ask which pages are resident", NULL));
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
    if (pages.bytes > 0)
        BV_TRY(bv_check_os(context, bv_os_huge_and_locked_bytes(pages, &huge, &locked),
                           "read the process's mappings", NULL));
    const double bytes = (double)bv_max(pages.bytes, 1);
    *shares = (bevel_memory_shares){resident, huge / bytes, locked / bytes};
    return BEVEL_OK;
}
