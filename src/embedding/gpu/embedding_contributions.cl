/* From the gradient of a lookup's result to the contribution of each id. */
#include "gpu/dialect/elements.h"

#include "embedding/gpu/step_params.h"

/* Checks all but the ids, counts each feature's ids, and lists the samples by their bags. `lengths`
 * and `inverse` may be NULL. Bad lengths have been reported already. */
BV_INLINE void check_batch(bv_gpu_listing job, feature_pointer features, GLOBAL const void *offsets,
                           GLOBAL const void *lengths, GLOBAL const void *inverse,
                           GLOBAL const int64_t *first_bags, GLOBAL uint64_t *samples,
                           GLOBAL int64_t *id_counts, GLOBAL uint32_t *refusals,
                           GLOBAL bv_faults *faults) {
    const bv_gpu_bounds b = job.bags;
    bool is_good = true;
    for (int64_t i = thread_index(); i < bv_max(b.segments, 1); i += thread_count()) {
        const int64_t end = offset_at(b, offsets, bv_min(i + 1, b.segments));
        is_good &= check_segment(b, i, offset_at(b, offsets, i), end, !lengths, faults);
        is_good &= !lengths || i >= b.segments || index_at(lengths, job.wide_lengths, i) >= 0;
    }
    for (int64_t i = thread_index(); i < job.keys * job.samples; i += thread_count()) {
        const int64_t key = i / job.samples, bag = index_at(inverse, job.wide_inverse, i);
        const bool exists = bag >= 0 && bag < first_bags[key + 1] - first_bags[key];
        if (!exists)
            report_fault(faults, job.bad_inverse, key, i - key * job.samples, bag);
        samples[i] = (uint64_t)(exists ? first_bags[key] + bag : 0) << job.sample_index_bits | i;
        is_good &= exists;
    }
    for (int64_t i = thread_index(); i < job.features; i += thread_count()) {
        const int64_t bag = features[i].first_bag;
        id_counts[i] =
            bv_max(start_of(b, offsets, bag + features[i].bags) - start_of(b, offsets, bag), 0);
    }
    if (!is_good)
        raise_to(refusals + BV_BAD_BATCH, 1);
}

/* ---- Ids ---- */

typedef struct listed_id {
    feature_pointer f;
    int64_t position, in_feature;
    int64_t bag;        /* of the feature */
    int64_t begin, end; /* of that bag */
} listed_id;

/* `starts` has the first contribution of each feature. */
BV_INLINE listed_id find_id(bv_gpu_listing job, feature_pointer features,
                            GLOBAL const int64_t *starts, GLOBAL const void *offsets, int item) {
    int k = 0;
    for (int count = job.features; count > 1; count -= count >> 1)
        k += starts[k + (count >> 1)] <= item ? count >> 1 : 0;
    feature_pointer f = features + k;
    const int64_t in_feature = item - starts[k];
    const int64_t position = start_of(job.bags, offsets, f->first_bag) + in_feature;
    int64_t bag = f->first_bag;
    for (int64_t count = job.pooled ? f->bags : 0; count > 1; count -= count >> 1)
        bag += start_of(job.bags, offsets, bag + (count >> 1)) <= position ? count >> 1 : 0;
    const listed_id found = {f,
                             position,
                             in_feature,
                             job.pooled ? bag - f->first_bag : position,
                             start_of(job.bags, offsets, bag),
                             start_of(job.bags, offsets, bag + 1)};
    return found;
}

BV_INLINE int64_t row_or_none(bv_gpu_listing job, feature_pointer f, GLOBAL const char *remaps,
                              int64_t id) {
    const int64_t row = row_of_id(f, remaps, id);
    return row == BAD ? row_of_bad_id(f, job.reads_row_0) : row;
}

/* `left_out` has a count for each bag of each feature, or is NULL if none can be above 0. */
BV_INLINE float share_of(listed_id id, GLOBAL const uint32_t *left_out) {
    if (!id.f->divides)
        return 1;
    const int64_t absent = left_out ? left_out[id.f->first_item + id.bag] : 0;
    return 1 / (float)bv_max(id.end - id.begin - absent, 1);
}

/* For the features of one `launch`. A mean needs to know its bag, so it may first have to run with
 * `only_counts`. `weights` may be NULL. */
BV_INLINE void list_ids(bv_gpu_listing job, feature_pointer features, int launch,
                        GLOBAL const int64_t *RESTRICT starts, GLOBAL const void *RESTRICT offsets,
                        GLOBAL const void *RESTRICT ids, GLOBAL const char *RESTRICT remaps,
                        GLOBAL uint32_t *left_out, GLOBAL uint32_t *refusals, bool only_counts,
                        GLOBAL const float *RESTRICT weights, GLOBAL uint64_t *RESTRICT keys,
                        GLOBAL bv_gpu_contribution *RESTRICT contributions,
                        GLOBAL bv_faults *faults) {
    const int count = refusals[BV_BAD_BATCH] ? 0 : key_count(job.most, starts + job.features);
    for (int64_t item = thread_index(); item < count; item += thread_count()) {
        const listed_id id = find_id(job, features, starts, offsets, (int)item);
        feature_pointer f = id.f;
        if (f->launch != launch)
            continue;
        const int64_t given = index_at(ids, job.wide_ids, id.position);
        const int64_t row = row_or_none(job, f, remaps, given);
        if (only_counts) {
            if (f->divides && row == LEFT_OUT)
                fetch_add(left_out + f->first_item + id.bag, 1);
            continue;
        }
        if (job.reports_bad_ids && row == LEFT_OUT && row_of_id(f, remaps, given) == BAD) {
            report_bad_id(f, id.in_feature, given, faults);
            raise_to(refusals + BV_BAD_ID, 1);
        }
        const int64_t rank = row < 0 || f->first_key < 0 ? job.nowhere : f->first_key + row;
        const float share = share_of(id, left_out);
        const bv_gpu_contribution c = {f->out + id.bag * f->out_stride,
                                       weights ? weights[id.position] * share : share,
                                       f->takes_max ? (int32_t)(id.position - id.begin) : -1};
        keys[item] = (uint64_t)rank << job.index_bits | item;
        contributions[item] = c;
    }
}

/* ---- What only some steps need ---- */

BV_INLINE uint64_t load_bytes(GLOBAL const char *at, int count) {
    uint64_t bits = 0;
    BV_ROLLED
    for (int i = count; i-- > 0;)
        bits = bits << 8 | (uint8_t)at[i];
    return bits;
}

/* As bv_decode_row, for any table. */
BV_INLINE float table_value(feature_pointer f, GLOBAL const char *tables, int64_t row, int column) {
    GLOBAL const char *first = tables + f->table + row * f->row_stride;
    if (f->type != BV_U8) {
        GLOBAL const char *at = first + column * f->column_stride;
        const int size = (int)bv_type_size((bv_type)f->type);
        return float_of_bits(f->type, f->access == BV_BY_BYTES ? load_bytes(at, size)
                                                               : load_bits(at, size, 0));
    }
    const uint64_t words = load_bytes(first + f->scale_at, f->half_scale ? 4 : 8);
    const float2 map = scale_and_bias(f, (uint32_t)words, (uint32_t)(words >> 32));
    const int bit = column * f->bits, byte = (uint8_t)first[f->codes_at + bit / 8];
    return fmaf(map.x, (float)(byte >> bit % 8 & ((1 << f->bits) - 1)), map.y);
}

/* The place in the bag of the first id that has the column's maximum, or its first NaN. */
BV_INLINE int find_winner(bv_gpu_listing job, feature_pointer f, GLOBAL const void *offsets,
                          GLOBAL const void *ids, GLOBAL const char *remaps,
                          GLOBAL const char *tables, int64_t bag, int column) {
    const int64_t begin = start_of(job.bags, offsets, bag),
                  end = start_of(job.bags, offsets, bag + 1);
    int winner = -1;
    float best = 0;
    for (int64_t at = begin; at < end && best == best; at++) {
        const int64_t row = row_or_none(job, f, remaps, index_at(ids, job.wide_ids, at));
        const float x = row < 0 ? 0 : table_value(f, tables, row, column);
        if (row >= 0 && (winner < 0 || !(x <= best))) {
            winner = (int)(at - begin);
            best = x;
        }
    }
    return winner;
}

/* Over the samples that have this bag, in their order. */
BV_INLINE float sum_samples(bv_gpu_listing job, feature_pointer f, GLOBAL const uint64_t *samples,
                            GLOBAL const float *grad_out, int64_t bag, int column) {
    const int bits = job.sample_index_bits, count = (int)(job.keys * job.samples);
    float sum = 0;
    for (int i = first_of_rank(samples, bits, 0, count, bag);
         i < count && rank_of(samples[i], bits) == bag; i++)
        sum += grad_out[(index_of(samples[i], bits) - f->key * job.samples) * job.width +
                        f->column + column];
    return sum;
}

/* A thread has one column of a bag: its gradient, with inverse indices, and its winner, if the
 * feature takes maxima. */
BV_INLINE void prepare_bags(bv_gpu_listing job, feature_pointer features, int launch,
                            GLOBAL const void *offsets, GLOBAL const void *ids,
                            GLOBAL const char *remaps, GLOBAL const char *tables,
                            GLOBAL const uint32_t *refusals, GLOBAL const uint64_t *samples,
                            GLOBAL const float *grad_out, GLOBAL float *RESTRICT gradients,
                            GLOBAL int32_t *RESTRICT winners) {
    const int64_t count = refusals[BV_BAD_BATCH] ? 0 : job.feature_bags * job.widest;
    for (int64_t i = thread_index(); i < count; i += thread_count()) {
        const int64_t item = i / job.widest;
        feature_pointer f = feature_of_item(features, job.features, item);
        const int column = (int)(i - item * job.widest);
        const int64_t bag = item - f->first_item, at = f->out + bag * f->out_stride + column;
        if (f->launch != launch || column >= f->dim)
            continue;
        if (gradients)
            gradients[at] = sum_samples(job, f, samples, grad_out, f->first_bag + bag, column);
        if (f->takes_max)
            winners[at] =
                find_winner(job, f, offsets, ids, remaps, tables, f->first_bag + bag, column);
    }
}

/* Adds to the gradient of each id's weight. No two features of a launch share a key. */
BV_INLINE void weigh_ids(bv_gpu_listing job, feature_pointer features, int launch,
                         GLOBAL const int64_t *starts, GLOBAL const void *offsets,
                         GLOBAL const void *ids, GLOBAL const char *remaps,
                         GLOBAL const uint32_t *left_out, GLOBAL const uint32_t *refusals,
                         GLOBAL const char *tables, GLOBAL const float *gradients,
                         GLOBAL float *RESTRICT grad_weights, LOCAL float *chains) {
    enum { TEAM = BV_DOT_CHAINS, TEAMS = WAVE / TEAM };
    const int count = refusals[BV_BAD_BATCH] ? 0 : key_count(job.most, starts + job.features);
    const int thread = thread_in_group();
    for (int64_t first = wave_index() * TEAMS; first < count; first += wave_count() * TEAMS) {
        const int item = (int)first + lane_in_wave() / TEAM;
        const listed_id id = find_id(job, features, starts, offsets, (int)bv_min(item, count - 1));
        int64_t row = LEFT_OUT;
        if (item < count && id.f->launch == launch)
            row = row_or_none(job, id.f, remaps, index_at(ids, job.wide_ids, id.position));
        float sum = 0;
        for (int c = thread % TEAM; row >= 0 && c < id.f->dim; c += TEAM)
            sum = fmaf(gradients[id.f->out + id.bag * id.f->out_stride + c],
                       table_value(id.f, tables, row, c), sum);
        chains[thread] = sum;
        sync_wave();
        if (row >= 0 && thread % TEAM == 0) {
            for (int i = 1; i < TEAM; i++)
                sum += chains[thread + i];
            grad_weights[id.position] += sum * share_of(id, left_out);
        }
        sync_wave();
    }
}
