#include "io/checksum.h"

#include "io/kernels/checksum.h"

#include "dispatch/checksum_kernels.h"

static uint64_t term_of_part(const char *bytes, int64_t offset, int64_t count) {
    uint64_t word = 0;
    memcpy((char *)&word + offset % 8, bytes, count);
    return count > 0 ? bv_checksum_term(word, offset / 8) : 0;
}

uint64_t bv_checksum(const bevel_context *context, const char *bytes, int64_t offset,
                     int64_t count) {
    const int64_t head = bv_min(-offset & 7, count), words = (count - head) / 8;
    const int64_t tail_at = head + 8 * words;
    return term_of_part(bytes, offset, head) +
           bv_checksum_kernels_for(context->tiers)
               ->words(bytes + head, (offset + head) / 8, words) +
           term_of_part(bytes + tail_at, offset + tail_at, count - tail_at);
}

int64_t bv_extent_after(const bv_file_extent *extents, int64_t count, int64_t offset) {
    int64_t low = 0;
    for (int64_t high = count; low < high;) {
        const int64_t middle = low + (high - low) / 2;
        if (extents[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

void bv_checksum_block(const bevel_context *context, const bv_file_extent *extents,
                       int64_t extent_count, _Atomic uint64_t *sums, const char *block,
                       int64_t offset, int64_t bytes) {
    for (int64_t i = bv_extent_after(extents, extent_count, offset);
         i < extent_count && extents[i].begin < offset + bytes; i++) {
        const int64_t begin = bv_max(extents[i].begin, offset);
        const int64_t end = bv_min(extents[i].end, offset + bytes);
        if (extents[i].has_checksum)
            sums[i] += bv_checksum(context, block + (begin - offset), begin, end - begin);
    }
}
