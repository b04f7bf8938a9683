/* Lookups. A team's threads each resolve one id, and leave it in local memory for the others, so
 * that an id is read and checked once. No wave waits for another. */
#include "embedding/gpu/rows.h"

typedef struct piece {
    feature_pointer f;
    int team_bits, block;
    int count; /* of ids; negative if there is no such piece */
    int64_t begin;
    int64_t row;  /* of the feature's result */
    int64_t slot; /* if it is part of a long bag, and otherwise negative */
} piece;

/* ---- Finding a team's piece ---- */

/* The last feature that starts at that bag, or at that id, or before; or else the first. */
BV_INLINE feature_pointer find_feature(bool by_id, bv_gpu_pooling job, feature_pointer features,
                                       GLOBAL const void *offsets, int64_t x) {
    for (int count = job.features; count > 1; count -= count >> 1) {
        const int64_t bag = features[count >> 1].first_bag;
        features += (by_id ? start_of(job.bags, offsets, bag) : bag) <= x ? count >> 1 : 0;
    }
    return features;
}

/* Items go through the blocks of some rows of the result, one for each team. */
BV_INLINE piece piece_of_item(feature_pointer f, int64_t item) {
    const int64_t wave = f->blocks > 1 ? item / f->blocks : item;
    const int64_t row = (wave * WAVE + lane_in_wave()) >> f->team_bits;
    const piece p = {f, f->team_bits, (int)(item - wave * f->blocks), -1, 0, row, -1};
    return p;
}

BV_INLINE int member_of(piece p) { return thread_in_group() & ((1 << p.team_bits) - 1); }
BV_INLINE int column_in(piece p) { return ((p.block << p.team_bits) + member_of(p)) * COLUMNS; }

BV_INLINE piece first_piece(bv_gpu_pooling job, feature_pointer features,
                            GLOBAL const void *offsets, int64_t item, GLOBAL bv_faults *faults) {
    feature_pointer f = feature_of_item(features, job.features, item);
    piece p = piece_of_item(f, item - f->first_item);
    if (p.row >= f->bags)
        return p;
    const int64_t bag = f->first_bag + p.row;
    int64_t begin = offset_at(job.bags, offsets, bag), end = offset_at(job.bags, offsets, bag + 1);
    if (!check_segment(job.bags, bag, begin, end, column_in(p) == 0, faults))
        begin = end = 0;
    const int64_t count = (end - begin) * job.bags.scale;
    p.begin = begin * job.bags.scale;
    p.count = (int)bv_min(count, BV_PIECE_IDS);
    if (count > BV_PIECE_IDS)
        p.slot = slot_of(job, p.begin / BV_PIECE_IDS, f->layer, true);
    return p;
}

/* Its team is the whole wave. */
BV_INLINE piece later_piece(bv_gpu_pooling job, feature_pointer features,
                            GLOBAL const void *offsets, int64_t item,
                            GLOBAL bv_long_bag *long_bags) {
    const int64_t entry = item / job.window_blocks, window = entry / job.layers;
    const int layer = (int)(entry - window * job.layers);
    const int64_t at = window * BV_PIECE_IDS;
    const int64_t bag = bv_max(first_segment_from(job.bags, offsets, 0, at + 1) - 1, 0);
    const int64_t begin = start_of(job.bags, offsets, bag),
                  end = start_of(job.bags, offsets, bag + 1);
    feature_pointer last = find_feature(false, job, features, offsets, bag);
    piece p = {last - bv_max(last->layer - layer, 0),    count_bits(WAVE - 1),
               (int)(item - entry * job.window_blocks),  -1,
               at + ((begin - at) & (BV_PIECE_IDS - 1)), 0,
               slot_of(job, window, layer, false)};
    const bool exists = layer <= last->layer && bag >= last->first_bag &&
                        bag < last->first_bag + last->bags && begin < at && p.begin < end;
    if (column_in(p) == 0) {
        long_bags[entry].bag = exists && p.begin == begin + BV_PIECE_IDS ? bag : -1;
        long_bags[entry].feature = p.f - features;
    }
    if (exists)
        p.count = (int)bv_min(end - p.begin, BV_PIECE_IDS);
    return p;
}

/* Without pooling, each id is a piece, and all features have one width. */
BV_INLINE piece single_id(bv_gpu_pooling job, feature_pointer features, GLOBAL const void *offsets,
                          int64_t item) {
    piece p = piece_of_item(features, item);
    p.begin = p.row;
    p.f = find_feature(true, job, features, offsets, p.row);
    if (p.row >= start_of(job.bags, offsets, p.f->first_bag) &&
        p.row < start_of(job.bags, offsets, p.f->first_bag + p.f->bags))
        p.count = 1;
    return p;
}

/* ---- Pooling it ---- */

typedef struct operands {
    GLOBAL const void *offsets, *ids;
    GLOBAL const float *weights;
    GLOBAL const char *tables, *remaps;
    GLOBAL uint32_t *bad_ids; /* the two words of a count */
    GLOBAL bv_faults *faults;
} operands;

typedef struct weighted_id {
    int64_t id;
    float weight;
} weighted_id;

BV_INLINE weighted_id load_id(bv_gpu_pooling job, operands in, piece p, int i) {
    weighted_id loaded = {0, 1};
    if (i < p.count)
        loaded.id = index_at(in.ids, job.wide_ids, p.begin + i);
    if (i < p.count && job.weighted)
        loaded.weight = in.weights[p.begin + i];
    return loaded;
}

BV_INLINE uint4 resolve(bv_gpu_pooling job, operands in, piece p, int i, weighted_id loaded) {
    int64_t row = i < p.count ? row_of_id(p.f, in.remaps, loaded.id) : LEFT_OUT;
    if (row == BAD) {
        if (p.block == 0 && job.counts_bad_ids && fetch_add(in.bad_ids, 1) == ~0U)
            fetch_add(in.bad_ids + 1, 1);
        if (p.block == 0 && job.reports_bad_ids)
            report_bad_id(p.f, p.begin + i - start_of(job.bags, in.offsets, p.f->first_bag),
                          loaded.id, in.faults);
        row = row_of_bad_id(p.f, job.reads_row_0);
    }
    const uint64_t offset = (uint64_t)(row * p.f->row_stride);
    return make_uint4((uint32_t)offset, (uint32_t)(offset >> 32), bv_float_bits(loaded.weight),
                      (row >= 0 ? HAS_ROW : 0) | (row != LEFT_OUT ? IS_COUNTED : 0));
}

BV_INLINE int longest_in_wave(int count, LOCAL uint4 *wave_ids) {
    wave_ids[lane_in_wave()].x = (uint32_t)count;
    sync_wave();
    BV_UNROLL
    for (int lane = 0; lane < WAVE; lane += BV_SMALLEST_TEAM)
        count = (int)wave_ids[lane].x > count ? (int)wave_ids[lane].x : count;
    sync_wave();
    return count;
}

/* Gives the sum of the ids' tallies. The next ids are loaded before these rows, so that a turn pays
 * one memory latency. */
BV_INLINE uint32_t pool_piece(bv_gpu_pooling job, operands in, piece p, LOCAL uint4 *group_ids,
                              float *sums) {
    const int team = 1 << p.team_bits, member = member_of(p), column = column_in(p);
    const int columns = (int)bv_min(p.f->dim - column, COLUMNS);
    LOCAL uint4 *team_ids = group_ids + (thread_in_group() - member);
    BV_UNROLL
    for (int c = 0; c < COLUMNS; c++)
        sums[c] = p.f->takes_max ? bv_bits_float(0xff800000) : job.pooled ? 0.0F : -0.0F;
    weighted_id next = load_id(job, in, p, member);
    const int longest = longest_in_wave(p.count, group_ids + (thread_in_group() & -WAVE));
    uint32_t tally = 0;
    for (int first = 0; first < longest; first += team) {
        team_ids[member] = resolve(job, in, p, first + member, next);
        next = load_id(job, in, p, first + team + member);
        sync_wave();
        BV_ROLLED
        for (int i = 0; i < team && first + i < p.count && columns > 0; i += ROWS) {
            pool_rows(p.f, in.tables + p.f->table, column, columns, team_ids + i, sums);
            BV_UNROLL
            for (int r = 0; r < ROWS; r++)
                tally += team_ids[i + r].w;
        }
        sync_wave();
    }
    return tally;
}

BV_INLINE void store_quad(GLOBAL void *out, int type, bool as_fbgemm, int64_t at, const float *x) {
    if (type == BV_F32)
        *(GLOBAL float4 *)((GLOBAL float *)out + at) = make_float4(x[0], x[1], x[2], x[3]);
    else
        *(GLOBAL uint2 *)((GLOBAL uint16_t *)out + at) =
            make_uint2(to_half(type, as_fbgemm, x[0]) | to_half(type, as_fbgemm, x[1]) << 16,
                       to_half(type, as_fbgemm, x[2]) | to_half(type, as_fbgemm, x[3]) << 16);
}

BV_INLINE void finish_bag(bv_gpu_pooling job, piece p, bv_piece_counts counts, float *x,
                          GLOBAL void *out) {
    const float count = (float)counts.counted;
    const int columns = p.f->dim - column_in(p);
    const int64_t at = p.f->out + p.row * p.f->out_stride + column_in(p);
    BV_UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        x[c] = counts.rows > 0 ? x[c] : 0;
        if (p.f->divides && count > 1)
            x[c] = job.rounds_as_fbgemm ? x[c] * (1 / count) : x[c] / count;
    }
    BV_UNROLL
    for (int c = 0; c < COLUMNS; c++) {
        if (c < columns && !p.f->stores_vectors)
            store_column(out, job.out_type, job.rounds_as_fbgemm, at + c, x[c]);
        else if (c < columns && c % 4 == 0)
            store_quad(out, job.out_type, job.rounds_as_fbgemm, at + c, x + c);
    }
}

BV_INLINE void pool_bags(bv_gpu_pooling job, feature_pointer features,
                         GLOBAL const void *RESTRICT offsets, GLOBAL const void *RESTRICT ids,
                         GLOBAL const float *RESTRICT weights, GLOBAL const char *RESTRICT tables,
                         GLOBAL const char *RESTRICT remaps, GLOBAL void *RESTRICT out,
                         GLOBAL float *RESTRICT partials, GLOBAL bv_piece_counts *RESTRICT counts,
                         GLOBAL bv_long_bag *RESTRICT long_bags, GLOBAL uint32_t *bad_ids,
                         GLOBAL bv_faults *faults, LOCAL uint4 *group_ids) {
    const operands in = {offsets, ids, weights, tables, remaps, bad_ids, faults};
    for (int64_t item = wave_index(); item < job.items; item += wave_count()) {
        piece p;
        if (!job.pooled)
            p = single_id(job, features, offsets, item);
        else if (item < job.window_items)
            p = later_piece(job, features, offsets, item, long_bags);
        else
            p = first_piece(job, features, offsets, item, faults);
        float sums[COLUMNS];
        const uint32_t tally = pool_piece(job, in, p, group_ids, sums);
        const bv_piece_counts pooled = {(int32_t)(tally / HAS_ROW), (int32_t)(tally % HAS_ROW)};
        const int column = column_in(p);
        if (p.count >= 0 && column < p.f->dim && p.slot < 0) {
            finish_bag(job, p, pooled, sums, out);
        } else if (p.count >= 0 && column < p.f->dim) {
            BV_UNROLL
            for (int c = 0; c < COLUMNS; c += 4)
                store_quad(partials, BV_F32, false, p.slot * job.widest + column + c, sums + c);
            if (column == 0)
                counts[p.slot] = pooled;
        }
    }
}
