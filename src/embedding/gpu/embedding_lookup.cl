/* Lookups. No thread waits for another: each reads its bag's ids itself, as do its neighbours, who
 * share the cache line. Row types are run-time branches, so one launch serves all tables. MANY
 * says whether there is a list of features. */
#include "embedding/gpu/rows.h"

enum { PRUNED = -1, LEFT_OUT = -2, BAD = -3 };

typedef struct piece {
    int feature, lane;
    int count; /* of ids; negative if there is no such piece */
    int64_t begin;
    int64_t row;  /* of the feature's result */
    int64_t slot; /* if it is part of a long bag, and otherwise negative */
} piece;

typedef struct pooled {
    float values[COLUMNS];
    bv_piece_counts counts;
    int bad_ids, first_bad;
} pooled;

BV_INLINE bv_gpu_feature feature_at(bool many, bv_gpu_pooling job,
                                    GLOBAL const bv_gpu_feature *features, int k) {
    if (many)
        return features[k];
    return job.only;
}

BV_INLINE int64_t slot_of(bv_gpu_pooling job, int64_t window, int layer, bool is_first) {
    return 2 * (window * job.layers + layer) + is_first;
}

/* ---- Finding a thread's piece ---- */

typedef enum order { BY_ITEM, BY_BAG, BY_ID } order;

/* The last feature that starts at `x` or before, or else the first. */
BV_INLINE int find_feature(order by, bv_gpu_pooling job, GLOBAL const bv_gpu_feature *features,
                           GLOBAL const void *offsets, int64_t x) {
    int low = 0;
    for (int count = MANY ? job.features : 1; count > 1; count -= count >> 1) {
        GLOBAL const bv_gpu_feature *f = features + low + (count >> 1);
        const int64_t start = by == BY_ITEM  ? f->first_item
                              : by == BY_BAG ? f->first_bag
                                             : start_of(job.bags, offsets, f->first_bag);
        low += start <= x ? count >> 1 : 0;
    }
    return low;
}

BV_INLINE piece first_piece(bv_gpu_pooling job, GLOBAL const bv_gpu_feature *features,
                            GLOBAL const void *offsets, int64_t item, GLOBAL bv_faults *faults) {
    piece p = {find_feature(BY_ITEM, job, features, offsets, item), 0, -1, 0, 0, -1};
    const bv_gpu_feature f = feature_at(MANY, job, features, p.feature);
    p.row = (item - f.first_item) / f.lanes;
    p.lane = (int)(item - f.first_item - p.row * f.lanes);
    if (p.row >= f.bags)
        return p;
    const int64_t bag = f.first_bag + p.row;
    int64_t begin = offset_at(job.bags, offsets, bag), end = offset_at(job.bags, offsets, bag + 1);
    if (!check_segment(job.bags, bag, begin, end, p.lane == 0, faults))
        begin = end = 0;
    const int64_t count = (end - begin) * job.bags.scale;
    p.begin = begin * job.bags.scale;
    p.count = (int)bv_min(count, BV_PIECE_IDS);
    if (count > BV_PIECE_IDS)
        p.slot = slot_of(job, p.begin / BV_PIECE_IDS, f.layer, true);
    return p;
}

BV_INLINE piece later_piece(bv_gpu_pooling job, GLOBAL const bv_gpu_feature *features,
                            GLOBAL const void *offsets, int64_t item,
                            GLOBAL bv_long_bag *long_bags) {
    const int64_t entry = item / job.most_lanes, window = entry / job.layers;
    const int layer = (int)(entry - window * job.layers);
    piece p = {0, (int)(item - entry * job.most_lanes), -1, 0, 0, -1};
    if (window >= job.windows)
        return p;
    const int64_t at = window * BV_PIECE_IDS;
    const int64_t bag = bv_max(first_segment_from(job.bags, offsets, 0, at + 1) - 1, 0);
    const int64_t begin = start_of(job.bags, offsets, bag),
                  end = start_of(job.bags, offsets, bag + 1);
    const int last = find_feature(BY_BAG, job, features, offsets, bag);
    p.feature = last - feature_at(MANY, job, features, last).layer + layer;
    const bv_gpu_feature f = feature_at(MANY, job, features, p.feature < last ? p.feature : last);
    p.begin = at + ((begin - at) & (BV_PIECE_IDS - 1));
    const bool exists = p.feature <= last && bag >= f.first_bag && bag < f.first_bag + f.bags &&
                        begin < at && p.begin < end;
    if (p.lane == 0) {
        long_bags[entry].bag = exists && p.begin == begin + BV_PIECE_IDS ? bag : -1;
        long_bags[entry].feature = p.feature;
    }
    if (exists && p.lane < f.lanes)
        p.count = (int)bv_min(end - p.begin, BV_PIECE_IDS);
    p.slot = slot_of(job, window, layer, false);
    return p;
}

/* Without pooling, each id is a piece, and all features have one width. */
BV_INLINE piece single_id(bv_gpu_pooling job, GLOBAL const bv_gpu_feature *features,
                          GLOBAL const void *offsets, int64_t item) {
    const int64_t at = item / job.most_lanes;
    piece p = {find_feature(BY_ID, job, features, offsets, at),
               (int)(item - at * job.most_lanes),
               -1,
               at,
               at,
               -1};
    const bv_gpu_feature f = feature_at(MANY, job, features, p.feature);
    if (at >= start_of(job.bags, offsets, f.first_bag) &&
        at < start_of(job.bags, offsets, f.first_bag + f.bags))
        p.count = 1;
    return p;
}

/* ---- Pooling it ---- */

/* As bv_row_of_id. */
BV_INLINE int64_t row_of_id(const bv_gpu_feature *f, GLOBAL const char *remaps, int64_t id) {
    if (id < 0)
        return id == -1 && f->pruned ? PRUNED : BAD;
    if (id == f->padding)
        return LEFT_OUT;
    if (f->remap_count >= 0) {
        if (id >= f->remap_count)
            return BAD;
        if ((id = load_index(remaps + f->remap, f->wide_remap, id)) == -1)
            return PRUNED;
    }
    return (uint64_t)id < (uint64_t)f->rows ? id : BAD;
}

BV_INLINE void load_ids(bv_gpu_pooling job, GLOBAL const void *ids, piece p, int first,
                        int64_t *to) {
    BV_UNROLL
    for (int r = 0; r < ROWS; r++)
        to[r] = index_at(ids, job.wide_ids, p.begin + (first + r < p.count ? first + r : first));
}

/* The formulas of bv_row_kernels. Adding -0 changes nothing, so those for codes serve floats. */
BV_INLINE void add_row(const bv_gpu_feature *f, const float *values, float factor, float shift,
                       float *sums) {
    if (f->takes_max) {
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++) {
            const float x = fmaf(factor, values[c], 0.0F + shift);
            sums[c] = x > sums[c] || x != x ? x : sums[c];
        }
    } else {
        BV_UNROLL
        for (int c = 0; c < COLUMNS; c++)
            sums[c] = fmaf(factor, values[c], sums[c] + shift);
    }
}

/* The next ids are loaded before these rows, so that an iteration pays one memory latency. */
BV_INLINE pooled pool_piece(bv_gpu_pooling job, const bv_gpu_feature *f, piece p, int columns,
                            GLOBAL const void *ids, GLOBAL const float *weights,
                            GLOBAL const char *tables, GLOBAL const char *remaps) {
    pooled result = {{0}, {0, 0}, 0, 0};
    BV_UNROLL
    for (int c = 0; c < COLUMNS; c++)
        result.values[c] = f->takes_max ? bv_bits_float(0xff800000) : job.pooled ? 0.0F : -0.0F;
    int64_t next[ROWS] = {0};
    if (p.count > 0)
        load_ids(job, ids, p, 0, next);
    for (int first = 0; first < p.count; first += ROWS) {
        int64_t rows[ROWS];
        float weight[ROWS];
        BV_UNROLL
        for (int r = 0; r < ROWS; r++) {
            rows[r] = first + r < p.count ? row_of_id(f, remaps, next[r]) : LEFT_OUT;
            if (rows[r] == BAD) {
                result.first_bad = result.bad_ids++ ? result.first_bad : first + r;
                rows[r] = job.reads_row_0 && f->rows > 0 ? 0 : LEFT_OUT;
            }
            result.counts.rows += rows[r] >= 0;
            result.counts.counted += rows[r] != LEFT_OUT;
            weight[r] = job.weighted && rows[r] >= 0 ? weights[p.begin + first + r] : 1;
        }
        if (first + ROWS < p.count)
            load_ids(job, ids, p, first + ROWS, next);
        fetched got;
        load_rows(f, tables + f->table, p.lane, columns, rows, &got);
        BV_UNROLL
        for (int r = 0; r < ROWS; r++)
            if (rows[r] >= 0)
                add_row(f, got.values[r], weight[r] * got.scales[r],
                        f->type == BV_U8 ? weight[r] * got.biases[r] : -0.0F, result.values);
    }
    return result;
}

BV_INLINE void finish_bag(bv_gpu_pooling job, const bv_gpu_feature *f, pooled *result) {
    const float count = (float)result->counts.counted;
    BV_UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        float x = result->counts.rows > 0 ? result->values[c] : 0;
        if (f->divides && count > 1)
            x = job.rounds_as_fbgemm ? x * (1 / count) : x / count;
        result->values[c] = x;
    }
}

/* `bad_ids` is the two words of a count. */
BV_INLINE void note_bad_ids(bv_gpu_pooling job, const bv_gpu_feature *f, GLOBAL const void *offsets,
                            GLOBAL const void *ids, int64_t first, uint32_t count,
                            GLOBAL uint32_t *bad_ids, GLOBAL bv_faults *faults) {
    if (job.counts_bad_ids && fetch_add(bad_ids, count) + count < count)
        fetch_add(bad_ids + 1, 1);
    if (!job.reports_bad_ids)
        return;
    const int64_t position = first - start_of(job.bags, offsets, f->first_bag),
                  id = index_at(ids, job.wide_ids, first);
    report_fault(faults, f->bad_id, position, f->names_feature ? f->number : id,
                 f->names_feature ? id : f->rows);
}

BV_INLINE void pool_bags(bv_gpu_pooling job, GLOBAL const bv_gpu_feature *RESTRICT features,
                         GLOBAL const void *RESTRICT offsets, GLOBAL const void *RESTRICT ids,
                         GLOBAL const float *RESTRICT weights, GLOBAL const char *RESTRICT tables,
                         GLOBAL const char *RESTRICT remaps, GLOBAL void *RESTRICT out,
                         GLOBAL float *RESTRICT partials, GLOBAL bv_piece_counts *RESTRICT counts,
                         GLOBAL bv_long_bag *RESTRICT long_bags, GLOBAL uint32_t *bad_ids,
                         GLOBAL bv_faults *faults) {
    for (int64_t item = thread_index(); item < job.items; item += thread_count()) {
        piece p;
        if (!job.pooled)
            p = single_id(job, features, offsets, item);
        else if (item < job.window_items)
            p = later_piece(job, features, offsets, item, long_bags);
        else
            p = first_piece(job, features, offsets, item, faults);
        if (p.count < 0)
            continue;
        bv_gpu_feature f = feature_at(MANY, job, features, p.feature);
        const int column = p.lane * COLUMNS, columns = (int)bv_min(f.dim - column, COLUMNS);
        pooled result = pool_piece(job, &f, p, columns, ids, weights, tables, remaps);
        f = feature_at(MANY, job, features, p.feature); /* so that the loop need not keep it all */
        if (result.bad_ids > 0 && p.lane == 0)
            note_bad_ids(job, &f, offsets, ids, p.begin + result.first_bad, result.bad_ids, bad_ids,
                         faults);
        if (p.slot < 0) {
            finish_bag(job, &f, &result);
            store_columns(out, job.out_type, job.rounds_as_fbgemm, f.stores_vectors,
                          f.out + p.row * f.out_stride + column, columns, result.values);
            continue;
        }
        store_columns(partials, BV_F32, false, true, p.slot * job.most_lanes * COLUMNS + column,
                      COLUMNS, result.values);
        if (p.lane == 0)
            counts[p.slot] = result.counts;
    }
}

/* ---- Afterwards ---- */

#ifdef HAS_FLOAT64
typedef double joined;
#else
typedef float joined;
#endif

/* A thread joins one column of a long bag's pieces, in their order. */
BV_INLINE void join_bags(bv_gpu_pooling job, GLOBAL const bv_gpu_feature *RESTRICT features,
                         GLOBAL const void *RESTRICT offsets, GLOBAL const float *RESTRICT partials,
                         GLOBAL const bv_piece_counts *RESTRICT counts,
                         GLOBAL const bv_long_bag *RESTRICT long_bags, GLOBAL void *RESTRICT out) {
    enum { AT_ONCE = 8 };
    const int width = job.most_lanes * COLUMNS;
    for (int64_t i = thread_index(); i < job.windows * job.layers * width; i += thread_count()) {
        const int64_t entry = i / width, bag = long_bags[entry].bag;
        if (bag < 0)
            continue;
        const bv_gpu_feature f = feature_at(MANY, job, features, (int)long_bags[entry].feature);
        const int column = (int)(i - entry * width);
        const int64_t begin = start_of(job.bags, offsets, bag), window = begin / BV_PIECE_IDS;
        const int64_t pieces =
            column < f.dim ? bv_ceil_div(start_of(job.bags, offsets, bag + 1) - begin, BV_PIECE_IDS)
                           : 0;
        joined total = f.takes_max ? bv_bits_float(0xff800000) : 0;
        int64_t rows = 0, counted = 0;
        for (int64_t first = 0; first < pieces; first += AT_ONCE) {
            float x[AT_ONCE];
            bv_piece_counts n[AT_ONCE];
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++) {
                const int64_t which = bv_min(first + k, pieces - 1),
                              slot = slot_of(job, window + which, f.layer, which == 0);
                x[k] = partials[slot * width + column];
                n[k] = counts[slot];
            }
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++) {
                if (first + k >= pieces)
                    break;
                total = !f.takes_max ? total + x[k] : x[k] > total || x[k] != x[k] ? x[k] : total;
                rows += n[k].rows;
                counted += n[k].counted;
            }
        }
        if (f.divides)
            total /= (joined)bv_max(counted, 1);
        if (pieces > 0)
            store_column(out, job.out_type, job.rounds_as_fbgemm,
                         f.out + (bag - f.first_bag) * f.out_stride + column,
                         rows > 0 ? (float)total : 0);
    }
}

/* Gives each sample the row of its bag, for inverse indices. A bad one gives zeros. */
BV_INLINE void expand_samples(bv_gpu_pooling job, GLOBAL const bv_gpu_feature *RESTRICT features,
                              GLOBAL const void *RESTRICT inverse, bool wide, int64_t samples,
                              GLOBAL const void *RESTRICT bags, GLOBAL void *RESTRICT out,
                              int64_t width, GLOBAL bv_faults *faults, int bad_index) {
    const int size = (int)bv_type_size((bv_type)job.out_type);
    for (int64_t i = thread_index(); i < job.features * samples * job.most_lanes;
         i += thread_count()) {
        const int64_t entry = i / job.most_lanes, k = entry / samples, sample = entry - k * samples;
        const int lane = (int)(i - entry * job.most_lanes);
        const bv_gpu_feature f = feature_at(job.features > 1, job, features, (int)k);
        const int64_t bag = load_index(inverse, wide, f.key * samples + sample);
        const bool is_good = bag >= 0 && bag < f.bags;
        if (!is_good && lane == 0)
            report_fault(faults, bad_index, f.key, sample, bag);
        for (int c = lane; c < f.dim; c += job.most_lanes)
            store_bits(out, size, sample * width + f.column + c,
                       is_good ? load_bits(bags, size, f.out + bag * f.out_stride + c) : 0);
    }
}
