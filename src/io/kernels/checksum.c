#include "io/kernels/checksum.h"

#include "simd/simd.h"

/* Independent keys and sums hide the latency of their additions. */
enum { WORDS = V_BYTES / 8, STREAMS = 4, STEP = STREAMS * WORDS };

static uint64_t sum_words(const char *words, int64_t first_index, int64_t count) {
    vu64 keys[STREAMS], sums[STREAMS] = {0};
    for (int i = 0; i < STEP; i++)
        keys[i / WORDS][i % WORDS] = bv_checksum_key(first_index + i);
    int64_t done = 0;
    for (; done + STEP <= count; done += STEP) {
        BV_UNROLL
        for (int i = 0; i < STREAMS; i++) {
            const vu64 keyed = (vu64)vu8_load(words + 8 * done + i * V_BYTES) ^ keys[i];
            const vu64 swapped = vu64_swap_halves(keyed);
            sums[i] += vu64_multiply_low_halves(keyed, swapped) + swapped;
            keys[i] += STEP * BV_CHECKSUM_KEY_STEP;
        }
    }
    uint64_t sum = bv_checksum_words(words + 8 * done, first_index + done, count - done);
    for (int i = 0; i < STEP; i++)
        sum += sums[i / WORDS][i % WORDS];
    return sum;
}

const bv_checksum_kernels BV_TIERED(bv_checksum_kernels) = {sum_words};
