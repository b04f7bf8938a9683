#include "quantized/kernels/top_k.h"

#include "quantized/kernels/codes_simd.h"

BV_INLINE int64_t count_above(const bv_code_rows *row, uint8_t bound) {
    enum { MOST_COUNTED = 255 * V_BYTES };
    int64_t total = 0;
    for (int64_t first = 0; first < row->columns; first += MOST_COUNTED) {
        const int64_t end = bv_min(first + MOST_COUNTED, row->columns);
        vu8 counts = {0};
        for (int64_t c = first; c < end; c += V_BYTES)
            counts -= (vu8)(load_codes(row, row->codes + c, end - c) > bound);
        total += vu32_total(vu8_partial_sums(counts));
    }
    return total;
}

/* Finds the least code to take by bisection, which beats a histogram by far. */
static int64_t select_highest(const bv_code_rows *given, int64_t k, int64_t *places) {
    BV_ASSERT(k > 0 && k <= given->columns);
    const bv_code_rows row = *given;
    int least = highest_of(&row, row.codes);
    int64_t above = 0;
    for (int low = 0; low < least && k > 1;) {
        const int middle = (low + least) / 2;
        const int64_t count = count_above(&row, (uint8_t)middle);
        if (count >= k)
            low = middle + 1;
        else
            least = middle, above = count;
    }
    int64_t ties = k - above, listed = 0;
    for (int64_t c = 0; listed < k && c < row.columns; c += V_BYTES) {
        const vu8 codes = load_codes(&row, row.codes + c, row.columns - c);
        const vu8 wanted =
            (vu8)(codes >= (uint8_t)(least + (ties == 0))) & vu8_first(row.columns - c);
        for (uint64_t found = vu8_signs(wanted); found && listed < k; found &= found - 1) {
            const int64_t place = c + __builtin_ctzll(found);
            const bool is_tie = (row.codes[place] ^ row.flip) == least;
            if (is_tie && ties == 0)
                continue;
            ties -= is_tie;
            places[listed++] = place;
        }
    }
    return listed;
}

const bv_top_k_kernels BV_TIERED(bv_top_k_kernels) = {select_highest};
