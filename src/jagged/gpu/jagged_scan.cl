/* Lengths to offsets, in two passes over a few hundred parts. The first sums each, and the second
 * starts each from the sums before it. */
#include "gpu/dialect/collectives.h"
#include "gpu/dialect/elements.h"

#include "jagged/gpu/bounds.h"
#include "jagged/gpu/scan_params.h"

BV_INLINE int spread(int i) { return i + i / BV_SCAN_RUN; }

/* A negative length counts as 0. */
BV_INLINE void load_lengths(bv_scan_params scan, GLOBAL const void *lengths, int64_t first,
                            int64_t end, bool reports, GLOBAL bv_faults *faults,
                            LOCAL uint64_t *tile) {
    int64_t x[BV_SCAN_RUN];
    BV_UNROLL
    for (int k = 0; k < BV_SCAN_RUN; k++)
        x[k] = index_at(lengths, scan.wide_lengths,
                        bv_min(first + k * THREADS + thread_in_group(), end - 1));
    BV_UNROLL
    for (int k = 0; k < BV_SCAN_RUN; k++) {
        const int at = k * THREADS + thread_in_group();
        if (x[k] < 0 && first + at < end && reports)
            report_fault(faults, scan.negative, first + at, x[k], 0);
        tile[spread(at)] = first + at < end ? bv_max(x[k], 0) : 0;
    }
}

/* Replaces the thread's lengths by where they end. */
BV_INLINE void accumulate_run(bv_scan_params scan, int64_t first, uint64_t sum,
                              GLOBAL bv_faults *faults, LOCAL uint64_t *run) {
    const uint64_t most = scan.wide_offsets ? ~(uint64_t)0 >> 1 : ~0U >> 1;
    for (int k = 0; k < BV_SCAN_RUN; k++) {
        if (sum <= most && sum + run[k] > most)
            report_fault(faults, scan.overflows, scan.wide_offsets ? 64 : 32, first + k, 0);
        run[k] = sum += run[k];
    }
}

BV_INLINE void scan_lengths(bv_scan_params scan, GLOBAL const void *RESTRICT lengths, bool writes,
                            GLOBAL uint64_t *sums, GLOBAL void *RESTRICT offsets,
                            GLOBAL bv_faults *faults, LOCAL uint64_t *tile) {
    LOCAL uint32_t *exchange = (LOCAL uint32_t *)(tile + (BV_SCAN_RUN + 1) * THREADS);
    const int thread = thread_in_group();
    LOCAL uint64_t *run = tile + spread(thread * BV_SCAN_RUN);
    for (int64_t part = group_index(); part < scan.parts; part += group_count()) {
        const int64_t end = bv_min((part + 1) * scan.part, scan.count);
        uint64_t own = 0;
        for (int64_t earlier = thread; writes && earlier < part; earlier += THREADS)
            own += sums[earlier];
        uint64_t total = sum_over_group(own, exchange).all;
        for (int64_t first = part * scan.part; first < end; first += BV_SCAN_RUN * THREADS) {
            load_lengths(scan, lengths, first, end, writes, faults, tile);
            sync_group();
            own = 0;
            for (int k = 0; k < BV_SCAN_RUN; k++)
                own += run[k];
            const group_sums found = sum_over_group(own, exchange);
            if (writes)
                accumulate_run(scan, first + thread * BV_SCAN_RUN, total + found.before, faults,
                               run);
            total += found.all;
            sync_group();
            for (int at = thread; writes && at < BV_SCAN_RUN * THREADS && first + at < end;
                 at += THREADS)
                store_index(offsets, scan.wide_offsets, first + at + 1, (int64_t)tile[spread(at)]);
        }
        if (thread == 0 && !writes)
            sums[part] = total;
        if (thread == 0 && writes && part == 0)
            store_index(offsets, scan.wide_offsets, 0, 0);
        if (thread == 0 && writes && end == scan.count && scan.expected >= 0 &&
            total != (uint64_t)scan.expected)
            report_fault(faults, scan.disagrees, (int64_t)total, scan.expected, 0);
    }
}
