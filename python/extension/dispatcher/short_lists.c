/* Another thread may write the arguments, so what becomes an address is loaded once. */
#include "short_lists.h"

/* Past these, the library's wider vectors or its threads win. */
enum {
    MOST_VALUES = 4096,
    MOST_SCANNED = 512,
    MOST_ACCUMULATED = 2048,
    MOST_SUMMED = 6 << 10,
    MOST_MOVED = 64 << 10,
    MOST_PADDED_BYTES = 16 << 10,
    MOST_SHARDS = 64
};

typedef struct list {
    void *data;
    int64_t count;
    bool wide;
} list;

static inline bool is_dense(const bevel_tensor *t) {
    int64_t stride = 1;
    for (int d = t->ndim - 1; d >= 0 && t->strides; stride *= t->shape[d--])
        if (t->shape[d] > 1 && t->strides[d] != stride)
            return false;
    return true;
}

/* A constant for `wide` takes the branches on it out of a loop. */
static list list_as(const bevel_tensor *t, bool wide) { return (list){t->data, count_of(t), wide}; }
static list list_of(const bevel_tensor *t) { return list_as(t, t->dtype.bits == 64); }

static inline bool is_short(const bevel_tensor *t, int64_t most) {
    const int64_t count = count_of(t);
    return (has_dtype(t, BEVEL_INT64) || has_dtype(t, BEVEL_INT32)) && count > 0 && count <= most &&
           is_dense(t) && ((uintptr_t)t->data & (t->dtype.bits / 8 - 1)) == 0;
}

static int64_t get(list x, int64_t i) {
    return x.wide ? ((const int64_t *)x.data)[i] : ((const int32_t *)x.data)[i];
}

static int64_t get_once(list x, int64_t i) {
    return x.wide ? ((const volatile int64_t *)x.data)[i] : ((const volatile int32_t *)x.data)[i];
}

static void set(list x, int64_t i, int64_t value) {
    if (x.wide)
        ((int64_t *)x.data)[i] = value;
    else
        ((int32_t *)x.data)[i] = (int32_t)value;
}

/* Whether they rise from 0 or more to `limit` or less. */
static bool read_offsets(list offsets, int64_t limit, int64_t *bounds) {
    int64_t last = 0;
    bool rises = true;
    for (int64_t i = 0; i < offsets.count; last = bounds[i++]) {
        bounds[i] = get_once(offsets, i);
        rises &= bounds[i] >= last;
    }
    return rises && last <= limit;
}

typedef uint64_t words __attribute__((vector_size(16), aligned(4), may_alias));

/* The ORed bits of what has been summed. */
typedef struct summed_bits {
    words of_vectors;
    uint64_t of_others;
} summed_bits;

/* int32 are summed in pairs, as 64-bit words. That is right if is_plain_sum then holds. */
static inline uint64_t sum_of(list x, int64_t at, int64_t end, summed_bits *bits) {
    const int64_t size = x.wide ? 8 : 4, step = 2 * (int64_t)sizeof(words) / size;
    uint64_t sum = 0;
    if (at + step <= end) {
        words sums = {0};
        for (; at + step <= end; at += step) {
            const volatile words *pair = (const volatile words *)((char *)x.data + at * size);
            const words first = pair[0], second = pair[1];
            sums += first + second;
            bits->of_vectors |= first | second;
        }
        sum = sums[0] + sums[1];
        sum = x.wide ? sum : (uint32_t)(sum + (sum >> 32));
    }
    for (; at < end; at++) {
        const uint64_t value = get_once(x, at);
        bits->of_others |= value;
        sum += value;
    }
    return sum;
}

/* Whether no value was negative, and no sum of them overflowed. */
static inline bool is_plain_sum(list x, const summed_bits *bits) {
    const uint64_t vectors = bits->of_vectors[0] | bits->of_vectors[1];
    const uint64_t bound =
        bits->of_others | (x.wide ? vectors : (uint32_t)(vectors | vectors >> 32));
    return bound <= INT32_MAX && (x.wide || bound * x.count <= INT32_MAX);
}

static inline bool sum_runs(list lengths, int64_t run, int64_t total, int64_t *starts) {
    summed_bits bits = {0};
    uint64_t sum = *starts++ = 0;
    for (int64_t at = 0; at < lengths.count; at += run)
        *starts++ = (int64_t)(sum += sum_of(lengths, at, at + run, &bits));
    return is_plain_sum(lengths, &bits) && sum == (uint64_t)total;
}

/* Where each run of `run` lengths starts. They must add up to `total`. */
static bool read_lengths(const bevel_tensor *lengths, int64_t run, int64_t total, int64_t *starts) {
    return lengths->dtype.bits == 64 ? sum_runs(list_as(lengths, true), run, total, starts)
                                     : sum_runs(list_as(lengths, false), run, total, starts);
}

static inline bool accumulate(list from, list to) {
    uint64_t sum = 0, bits = 0;
    set(to, 0, 0);
    const int64_t count = from.count;
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; i++) {
        const uint64_t length = get(from, i);
        bits |= length;
        set(to, i + 1, (int64_t)(sum += length));
    }
    return (bits | sum) <= INT32_MAX;
}

bool short_cumsum(const bevel_tensor *lengths, const bevel_tensor *out) {
    return is_short(lengths, MOST_ACCUMULATED) &&
           (lengths->dtype.bits == 64 ? accumulate(list_as(lengths, true), list_as(out, true))
                                      : accumulate(list_as(lengths, false), list_as(out, false)));
}

static inline bool sum_segments(list from, list offsets, int64_t scale, list to) {
    summed_bits bits = {0};
    const int64_t limit = from.count / scale;
    int64_t begin = get_once(offsets, 0);
    for (int64_t segment = 0, end; segment < to.count; segment++, begin = end) {
        end = get_once(offsets, segment + 1);
        if ((uint64_t)end > (uint64_t)limit || (uint64_t)begin > (uint64_t)end)
            return false;
        set(to, segment, (int64_t)sum_of(from, begin * scale, end * scale, &bits));
    }
    return to.count > 0 && is_plain_sum(from, &bits);
}

bool short_segment_sum(const bevel_tensor *values, const bevel_tensor *offsets, int64_t scale,
                       const bevel_tensor *out) {
    if (!is_short(values, MOST_SUMMED) || !is_short(offsets, MOST_SHORT_SEGMENTS))
        return false;
    return values->dtype.bits == 64
               ? sum_segments(list_as(values, true), list_of(offsets), scale, list_as(out, true))
               : sum_segments(list_as(values, false), list_of(offsets), scale, list_as(out, false));
}

bool short_pad(const bevel_tensor *values, const bevel_tensor *offsets, const bevel_tensor *out) {
    int64_t bounds[MOST_SHORT_SEGMENTS];
    const int64_t size = out->dtype.bits / 8, bytes = count_of(out) * size;
    if (bytes == 0 || bytes > MOST_PADDED_BYTES || values->shape[0] == 0 || !is_dense(values) ||
        !is_short(offsets, MOST_SHORT_SEGMENTS) ||
        !read_offsets(list_of(offsets), values->shape[0], bounds))
        return false;
    const int64_t max_length = out->shape[1], row_bytes = out->strides[1] * size;
    char *to = memset(out->data, 0, bytes);
    for (int64_t segment = 0; segment < out->shape[0]; segment++, to += max_length * row_bytes) {
        const int64_t length = bounds[segment + 1] - bounds[segment];
        memcpy(to, (const char *)values->data + bounds[segment] * row_bytes,
               Py_MIN(length, max_length) * row_bytes);
    }
    return true;
}

/* Most segments are short, so each begins with a run of fixed length, whose excess the next ones
 * overwrite. */
static inline bool number_segments(list starts, list to) {
    enum { RUN = 8 };
    static const int32_t ints[RUN] = {0, 1, 2, 3, 4, 5, 6, 7};
    static const int64_t longs[RUN] = {0, 1, 2, 3, 4, 5, 6, 7};
    int64_t begin = 0;
    for (int64_t segment = 1; segment <= starts.count; segment++) {
        const int64_t end = segment < starts.count ? get_once(starts, segment) : to.count;
        if (end < begin || end > to.count)
            return false;
        const bool has_room = begin + RUN <= to.count;
        if (has_room && to.wide)
            memcpy((int64_t *)to.data + begin, longs, sizeof longs);
        else if (has_room)
            memcpy((int32_t *)to.data + begin, ints, sizeof ints);
        for (int32_t at = has_room ? RUN : 0, length = (int32_t)(end - begin); at < length; at++)
            set(to, begin + at, at);
        begin = end;
    }
    return true;
}

bool short_offsets_range(const bevel_tensor *starts, const bevel_tensor *out) {
    return out->shape[0] <= MOST_VALUES && is_short(starts, MOST_SHORT_SEGMENTS) &&
           get(list_of(starts), 0) == 0 &&
           (starts->dtype.bits == 64
                ? number_segments(list_as(starts, true), list_as(out, true))
                : number_segments(list_as(starts, false), list_as(out, false)));
}

/* An entry that repeats finds its place without the -1. */
static inline bool invert(list order, list to) {
    int64_t all_were_free = -1;
    memset(to.data, -1, to.count * (to.wide ? sizeof(int64_t) : sizeof(int32_t)));
#pragma GCC unroll 4
    for (int64_t i = 0; i < order.count; i++) {
        const uint64_t at = get_once(order, i);
        if (at >= (uint64_t)order.count)
            return false;
        all_were_free &= get(to, (int64_t)at);
        set(to, (int64_t)at, i);
    }
    return all_were_free < 0;
}

bool short_invert(const bevel_tensor *order, const bevel_tensor *out) {
    return is_short(order, INT32_MAX) &&
           (order->dtype.bits == 64 ? invert(list_as(order, true), list_as(out, true))
                                    : invert(list_as(order, false), list_as(out, false)));
}

bool short_ids_are_in_bounds(const bevel_tensor *ids, const bevel_tensor *offsets,
                             const bevel_tensor *rows) {
    int64_t bounds[MOST_SHORT_SEGMENTS];
    if (!is_short(ids, MOST_SCANNED) || !is_short(offsets, MOST_SHORT_SEGMENTS) ||
        !is_short(rows, MOST_SHORT_SEGMENTS) ||
        !read_offsets(list_of(offsets), ids->shape[0], bounds))
        return false;
    const list from = list_of(ids), limits = list_of(rows);
    const int64_t bags = offsets->shape[0] - 1, samples = bags / limits.count;
    uint64_t signs = 0;
    for (int64_t key = 0; key < limits.count; key++) {
        const uint64_t last_row = (uint64_t)get(limits, key) - 1;
        signs |= last_row | (last_row + 1);
        for (int64_t i = bounds[key * samples]; i < bounds[(key + 1) * samples]; i++)
            signs |= (uint64_t)get(from, i) | (last_row - (uint64_t)get(from, i));
    }
    return signs >> 63 == 0 && samples * limits.count == bags && bounds[0] == 0 &&
           bounds[bags] == from.count;
}

/* ---- Permuting ---- */

static bool is_payload(const bevel_tensor *t, int64_t count) {
    return t->shape[0] == count && count > 0 && is_dense(t);
}

bool short_plan_permute(const bevel_jagged *input, const bevel_tensor *order,
                        short_permutation *p) {
    const bevel_tensor *lengths = input->lengths;
    const int64_t values = input->values->shape[0], items = lengths->shape[0];
    if (items > MOST_SHORT_SEGMENTS || !is_short(lengths, MOST_SUMMED) ||
        !is_short(order, MOST_SHORT_SEGMENTS) || !is_payload(input->values, values) ||
        (input->weights && !is_payload(input->weights, values)) ||
        !read_lengths(lengths, lengths->ndim == 2 ? lengths->shape[1] : 1, values, p->starts))
        return false;
    const list chosen = list_of(order);
    p->count = chosen.count;
    p->total = 0;
    for (int64_t i = 0; i < chosen.count; i++) {
        const int64_t item = p->order[i] = get_once(chosen, i);
        if (item < 0 || item >= items)
            return false;
        p->total += p->starts[item + 1] - p->starts[item];
    }
    return p->total > 0 && p->total <= MOST_MOVED;
}

/* Most runs have one element, which is not worth a call. */
static char *append(char *to, const char *from, int64_t bytes) {
    if (bytes == sizeof(int32_t))
        memcpy(to, from, sizeof(int32_t));
    else if (bytes == sizeof(int64_t))
        memcpy(to, from, sizeof(int64_t));
    else
        memcpy(to, from, bytes);
    return to + bytes;
}

static void gather(const bevel_tensor *from, const short_permutation *p, const bevel_tensor *out) {
    const int64_t size = from->dtype.bits / 8;
    char *to = out->data;
    for (int64_t i = 0; i < p->count; i++) {
        const int64_t *bounds = p->starts + p->order[i];
        to =
            append(to, (const char *)from->data + bounds[0] * size, (bounds[1] - bounds[0]) * size);
    }
}

void short_permute(const bevel_jagged *input, const short_permutation *p, const bevel_jagged *out) {
    const bevel_tensor *lengths = input->lengths;
    const int64_t bytes = (lengths->ndim == 2 ? lengths->shape[1] : 1) * (lengths->dtype.bits / 8);
    char *to = out->lengths->data;
    for (int64_t i = 0; i < p->count; i++)
        to = append(to, (const char *)lengths->data + p->order[i] * bytes, bytes);
    gather(input->values, p, out->values);
    if (input->weights)
        gather(input->weights, p, out->weights);
}

/* ---- Bucketizing ---- */

typedef struct buckets {
    int64_t shards, segments;
    int64_t starts[MOST_SHORT_SEGMENTS + 1];
    uint8_t shard_of[MOST_VALUES];
    uint32_t new_ids[MOST_VALUES];
} buckets;

// NOLINTBEGIN(clang-analyzer-core.uninitialized.*): the keys cover the segments, and those the ids

/* Only for ids that their key's blocks hold. Those divide in 32 bits, which is faster. */
static bool find_shards(list ids, list sizes, bool keeps_ids, list lengths, buckets *b) {
    const int64_t segments = b->segments, samples = segments / sizes.count;
    for (int64_t key = 0, segment = 0; key < sizes.count; key++) {
        const int64_t size = get_once(sizes, key);
        if (size < 1 || size > UINT32_MAX / b->shards)
            return false;
        const uint64_t limit = size * b->shards;
        for (; segment < (key + 1) * samples; segment++)
            for (int64_t i = b->starts[segment], end = b->starts[segment + 1]; i < end; i++) {
                const uint64_t id = get_once(ids, i);
                if (id >= limit)
                    return false;
                const uint32_t shard = (uint32_t)id / (uint32_t)size;
                b->shard_of[i] = (uint8_t)shard;
                b->new_ids[i] = keeps_ids ? (uint32_t)id : (uint32_t)id % (uint32_t)size;
                const int64_t at = shard * segments + segment;
                set(lengths, at, get(lengths, at) + 1);
            }
    }
    return true;
}

static void find_cursors(list lengths, const buckets *b, int64_t *cursors) {
    for (int64_t shard = 0, at = 0, next = 0; shard < b->shards; shard++)
        for (cursors[shard] = next; at < (shard + 1) * b->segments; at++)
            next += get(lengths, at);
}

/* The results that a caller may ask for. */
static void deal_extras(const bevel_jagged *input, const bevel_bucketize_options *o,
                        const buckets *b, int64_t *cursors, const bevel_jagged *out) {
    const int64_t size = input->weights ? input->weights->dtype.bits / 8 : 0;
    const list none = {0}, positions = o->positions ? list_of(o->positions) : none,
               inverse = o->inverse ? list_of(o->inverse) : none,
               shards = o->shard_of ? list_of(o->shard_of) : none;
    for (int64_t segment = 0; segment < b->segments; segment++)
        for (int64_t i = b->starts[segment]; i < b->starts[segment + 1]; i++) {
            const int64_t to = cursors[b->shard_of[i]]++;
            if (input->weights)
                append((char *)out->weights->data + to * size,
                       (const char *)input->weights->data + i * size, size);
            if (positions.data)
                set(positions, to, i - b->starts[segment]);
            if (inverse.data)
                set(inverse, i, to);
            if (shards.data)
                set(shards, i, b->shard_of[i]);
        }
}

bool short_bucketize(const bevel_jagged *input, const bevel_tensor *block_sizes,
                     const bevel_bucketize_options *o, const bevel_jagged *out) {
    buckets b;
    b.shards = out->lengths->shape[0];
    b.segments = count_of(input->lengths);
    const int64_t total = input->values->shape[0];
    if (o->stride_per_key || o->boundaries || o->block_counts || b.shards > MOST_SHARDS ||
        !is_short(input->lengths, MOST_SHORT_SEGMENTS) || !is_short(input->values, MOST_VALUES) ||
        !is_short(block_sizes, MOST_SHORT_SEGMENTS) ||
        (input->weights && !is_payload(input->weights, total)) ||
        !read_lengths(input->lengths, 1, total, b.starts))
        return false;
    const list lengths = list_of(out->lengths), values = list_of(out->values);
    memset(lengths.data, 0, lengths.count * (out->lengths->dtype.bits / 8));
    if (!find_shards(list_of(input->values), list_of(block_sizes), o->keeps_ids, lengths, &b))
        return false;
    int64_t cursors[MOST_SHARDS];
    find_cursors(lengths, &b, cursors);
    for (int64_t i = 0; i < total; i++)
        set(values, cursors[b.shard_of[i]]++, b.new_ids[i]);
    if (input->weights || o->positions || o->inverse || o->shard_of) {
        find_cursors(lengths, &b, cursors);
        deal_extras(input, o, &b, cursors, out);
    }
    return true;
}

// NOLINTEND(clang-analyzer-core.uninitialized.*)
