/* One pass of a stable radix sort. `counts` is [parts][BV_DIGITS]. */
#include "gpu/dialect/dialect.h"

#include "embedding/gpu/sort_params.h"

BV_INLINE int digit_of(bv_sort_pass pass, uint64_t key) {
    return (int)(key >> pass.shift) & (BV_DIGITS - 1);
}

BV_INLINE int start_of_part(bv_sort_pass pass, int count, int64_t part) {
    return (int)bv_min(part * ((count + pass.parts - 1) / pass.parts), count);
}

BV_INLINE void count_digits(bv_sort_pass pass, GLOBAL const int64_t *known_count,
                            GLOBAL const uint64_t *RESTRICT keys, GLOBAL uint32_t *RESTRICT counts,
                            LOCAL uint32_t *found) {
    enum { AT_ONCE = 4 };
    const int count = key_count(pass.most, known_count), thread = thread_in_group();
    for (int64_t part = group_index(); part < pass.parts; part += group_count()) {
        const int end = start_of_part(pass, count, part + 1);
        for (int digit = thread; digit < BV_DIGITS; digit += THREADS)
            found[digit] = 0;
        sync_group();
        for (int i = start_of_part(pass, count, part) + thread; i < end; i += AT_ONCE * THREADS) {
            uint64_t some[AT_ONCE];
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++)
                some[k] = keys[i + k * THREADS < end ? i + k * THREADS : i];
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++)
                add_local(found + digit_of(pass, some[k]), i + k * THREADS < end);
        }
        sync_group();
        for (int digit = thread; digit < BV_DIGITS; digit += THREADS)
            counts[part * BV_DIGITS + digit] = found[digit];
    }
}

typedef struct scatter_memory {
    uint32_t totals[BV_DIGITS];
    uint32_t places[BV_DIGITS];                /* of the part's next key with that digit */
    uint32_t holders[THREADS / 32][BV_DIGITS]; /* a bit for each thread whose key has it */
} scatter_memory;

BV_INLINE void find_places(bv_sort_pass pass, GLOBAL const uint32_t *counts, int part,
                           LOCAL scatter_memory *memory) {
    for (int digit = thread_in_group(); digit < BV_DIGITS; digit += THREADS) {
        uint32_t total = 0, before = 0;
        BV_UNROLL_BY(32)
        for (int other = 0; other < pass.parts; other++) {
            before = other == part ? total : before;
            total += counts[other * BV_DIGITS + digit];
        }
        memory->totals[digit] = total;
        memory->places[digit] = before;
        for (int word = 0; word < THREADS / 32; word++)
            memory->holders[word][digit] = 0;
    }
    sync_group();
    for (int digit = thread_in_group(); digit < BV_DIGITS; digit += THREADS) {
        // NOLINTBEGIN(clang-analyzer-core.uninitialized.Assign): other threads wrote them
        uint32_t place = memory->places[digit];
        for (int lower = 0; lower < digit; lower++)
            place += memory->totals[lower];
        // NOLINTEND(clang-analyzer-core.uninitialized.Assign)
        memory->places[digit] = place;
    }
}

/* In a turn each thread has a key, which goes after those of earlier threads with its digit. */
BV_INLINE void scatter_keys(bv_sort_pass pass, GLOBAL const int64_t *known_count,
                            GLOBAL const uint64_t *RESTRICT keys,
                            GLOBAL const uint32_t *RESTRICT counts,
                            GLOBAL uint64_t *RESTRICT sorted, LOCAL scatter_memory *memory) {
    const int count = key_count(pass.most, known_count), thread = thread_in_group();
    const uint32_t own_bit = 1U << thread % 32;
    for (int64_t part = group_index(); part < pass.parts; part += group_count()) {
        const int begin = start_of_part(pass, count, part),
                  end = start_of_part(pass, count, part + 1);
        uint64_t next = begin + thread < end ? keys[begin + thread] : 0;
        find_places(pass, counts, (int)part, memory);
        for (int first = begin; first < end; first += THREADS) {
            const uint64_t key = next;
            const int digit = digit_of(pass, key), at = first + thread;
            if (at + THREADS < end)
                next = keys[at + THREADS];
            if (at < end)
                add_local(&memory->holders[thread / 32][digit], own_bit);
            sync_group();
            int before = 0, all = 0;
            BV_UNROLL
            for (int word = 0; word < THREADS / 32; word++) {
                const uint32_t bits = memory->holders[word][digit];
                before = word == thread / 32 ? all + count_bits(bits & (own_bit - 1)) : before;
                all += count_bits(bits);
            }
            if (at < end)
                sorted[memory->places[digit] + before] = key;
            sync_group();
            if (at < end && before == 0) {
                memory->places[digit] += all;
                BV_UNROLL
                for (int word = 0; word < THREADS / 32; word++)
                    memory->holders[word][digit] = 0;
            }
            sync_group();
        }
        sync_group();
    }
}
