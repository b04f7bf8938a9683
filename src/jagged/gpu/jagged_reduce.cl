/* Segment reductions. A group takes the pieces that start in a tile, and some columns of them. It
 * stages those values, so that memory is used alike under any skew. Then a team of threads, one for
 * each column, takes a short piece or a strand. */
#include "jagged/gpu/staging.h"

/* A thread's part in a tile. Rows count from its first step, without those that follow segments. */
typedef struct share {
    tile t;
    int team, teams, lane, column;
    int first_piece; /* of the first segment that starts in the tile */
    int first_row;   /* that is staged */
    GLOBAL void *out;
    GLOBAL total *partials;
    GLOBAL int64_t *owners;
    GLOBAL bv_faults *faults;
    LOCAL bv_reduce_memory *memory;
    LOCAL total *totals;
    LOCAL staged *values;
} share;

/* Steps of the tile. */
typedef struct piece {
    int begin, rows;
    bool is_first, is_whole;
} piece;

/* Both are read first, or hipcc chooses between their addresses, and so needs a stack. */
BV_INLINE int first_piece_of(const share *s, int j) {
    const int start = s->memory->tile.starts[j], carried = s->first_piece;
    return j > 0 ? start : carried;
}

BV_INLINE int end_of(bv_segment_reduce_params job, const share *s, int j) {
    return s->memory->tile.starts[j + 1] - job.tiling.cost;
}

/* The piece of segment j that holds step `at`. It has no rows if that belongs to an earlier tile.
 */
BV_INLINE piece piece_at(bv_segment_reduce_params job, const share *s, int j, int at) {
    const int most = 1 << job.piece_bits;
    const int first = first_piece_of(s, j), end = end_of(job, s, j);
    piece p;
    p.begin = first + (at > first ? (at - first) & -most : 0);
    p.rows = end - p.begin < most ? end - p.begin : most;
    p.is_first = p.begin == first && (j > 0 || s->t.lead <= 0);
    p.is_whole = p.is_first && end - first <= most;
    return p;
}

BV_INLINE void finish_piece(bv_segment_reduce_params job, const share *s, int j, piece p, total t) {
    const int64_t segment = first_segment_of(&s->memory->tile) + j;
    if (p.is_whole) {
        store_result(job, s->out, segment, s->column, t, p.rows, s->faults);
        return;
    }
    const int64_t slot = 2 * ((s->t.begin + p.begin) >> job.piece_bits) + p.is_first;
    s->partials[slot * job.width + s->column] = t;
    if (s->column == 0)
        s->owners[slot] = segment;
}

/* `sums` is a constant. */
BV_INLINE total fold_as(bool sums, bv_segment_reduce_params job, LOCAL const staged *values,
                        int first, int end, int step) {
    total t = neutral_total(job);
    BV_UNROLL_BY(4)
    for (int i = first; i < end; i += step)
        t = combine(job, sums, t, total_of(values[staged_at(i)]));
    return t;
}

/* Of the rows of a piece of segment j, every `stride`th from `which`. */
BV_INLINE total fold(bv_segment_reduce_params job, const share *s, int j, piece p, int which,
                     int stride) {
    const int row = p.begin - job.tiling.cost * j - s->first_row;
    const int first = (row + which) * job.columns + s->lane, end = (row + p.rows) * job.columns;
    if (job.sums)
        return fold_as(true, job, s->values, first, end, stride * job.columns);
    return fold_as(false, job, s->values, first, end, stride * job.columns);
}

/* A piece with fewer than two is short. */
BV_INLINE int strands_of(bv_segment_reduce_params job, int rows) { return rows >> job.strand_bits; }

/* Only a segment's last piece can be short. */
BV_INLINE void reduce_short_pieces(bv_segment_reduce_params job, const share *s) {
    for (int j = s->team; j < s->t.count; j += s->teams) {
        const piece p = piece_at(job, s, j, end_of(job, s, j) - 1);
        if (strands_of(job, end_of(job, s, j) - first_piece_of(s, j)) > 1)
            s->memory->has_strands = 1;
        if (p.begin < job.tiling.steps && strands_of(job, p.rows) < 2 && (p.rows > 0 || p.is_whole))
            finish_piece(job, s, j, p, fold(job, s, j, p, 0, 1));
    }
}

/* The other pieces are found by marks, which are a strand's rows apart on the path. So a piece has
 * a mark for each of its strands, and perhaps one more. */
BV_INLINE void reduce_strands(bv_segment_reduce_params job, const share *s, int origin, int marks) {
    for (int mark = s->team; mark < marks; mark += s->teams) {
        const int at = origin + (mark << job.strand_bits);
        const int j = segment_at(s->memory->tile.starts, s->t.count, 0, at);
        const piece p = piece_at(job, s, j, at);
        const int count = strands_of(job, p.rows), which = strands_of(job, at - p.begin);
        if (s->lane == 0)
            s->memory->leaders[mark] = (int16_t)(count > 1 && which == 0 ? j : -1);
        if (count > 1 && which < count)
            s->totals[mark * job.columns + s->lane] = fold(job, s, j, p, which, count);
    }
}

BV_INLINE void join_strands(bv_segment_reduce_params job, const share *s, int origin, int marks) {
    for (int mark = s->team; mark < marks; mark += s->teams) {
        const int j = s->memory->leaders[mark];
        if (j < 0)
            continue;
        const piece p = piece_at(job, s, j, origin + (mark << job.strand_bits));
        LOCAL const total *totals = s->totals + mark * job.columns + s->lane;
        total t = totals[0];
        BV_UNROLL_BY(4)
        for (int next = 1; next < strands_of(job, p.rows); next++)
            t = combine(job, job.sums, t, totals[next * job.columns]);
        finish_piece(job, s, j, p, t);
    }
}

/* The step after the tile's last piece. */
BV_INLINE int end_of_pieces(bv_segment_reduce_params job, const share *s) {
    const piece last = piece_at(job, s, s->t.count - 1, job.tiling.steps - 1);
    return last.begin + last.rows;
}

BV_INLINE void stage_tile(bv_segment_reduce_params job, share *s, GLOBAL const char *values) {
    const int size = value_size(job), column = s->column;
    s->first_row = (int)bv_min(s->first_piece, end_of(job, s, 0));
    const int rows = end_of_pieces(job, s) - job.tiling.cost * (s->t.count - 1) - s->first_row;
    const int64_t row = s->t.begin - job.tiling.cost * s->t.segment + s->first_row;
    const stretch tile_values = {values + row * job.row_bytes + column * size,
                                 job.blocks > 1 ? job.row_bytes : BV_REDUCE_COLUMNS * size,
                                 rows * job.columns,
                                 job.blocks > 1 ? job.width - column : BV_REDUCE_COLUMNS};
    stage(job, tile_values, s->values);
}

/* `column` has been the group's first until now. */
BV_INLINE void join_team(bv_segment_reduce_params job, share *s) {
    const uint32_t columns = afresh(job.columns);
    s->teams = (int)(THREADS / columns);
    s->team = (int)(thread_in_group() / columns);
    s->lane = thread_in_group() - s->team * job.columns;
    s->column += s->lane;
    if (s->team >= s->teams || s->column >= job.width)
        s->team = BV_TILE_SEGMENTS; /* which is idle */
}

/* A unit is a block of a tile. */
BV_INLINE int64_t unit_in(int turn) { return group_index() + afresh(turn) * group_count(); }

/* The cuts of the group's next tiles are searched for all at once, so few tiles wait for one. */
BV_INLINE int64_t cut_for(bv_segment_reduce_params job, GLOBAL const void *offsets, int turn,
                          LOCAL int64_t *cuts) {
    enum { TILES = (THREADS < BV_CUTS_AHEAD ? THREADS : BV_CUTS_AHEAD) / 2 };
    const int thread = thread_in_group();
    if (turn % TILES == 0 && thread < 2 * TILES) {
        const int64_t index = unit_in(turn + thread / 2) / job.blocks;
        if (index < job.tiling.tiles)
            cuts[thread] = find_cut(job.tiling, offsets, index + thread % 2);
    }
    return thread < 2 ? cuts[turn % TILES * 2 + thread] : 0;
}

/* `owners` gets the segment of each slot that has a result in `partials`, and -1 for the others. */
BV_INLINE void reduce_tiles(bv_segment_reduce_params job, GLOBAL const void *RESTRICT offsets,
                            GLOBAL const char *RESTRICT values, GLOBAL void *RESTRICT out,
                            GLOBAL total *RESTRICT partials, GLOBAL int64_t *owners,
                            GLOBAL bv_faults *faults, LOCAL bv_reduce_memory *memory) {
    const int thread = thread_in_group();
    share s;
    s.out = out;
    s.partials = partials;
    s.owners = owners;
    s.faults = faults;
    s.memory = memory;
    s.totals = (LOCAL total *)(memory + 1);
    s.values = (LOCAL staged *)(s.totals + BV_MOST_TILE_STRANDS);
    for (int turn = 0; unit_in(turn) < job.tiling.tiles * job.blocks; turn++) {
        const int64_t unit = unit_in(turn);
        const int64_t index = job.blocks > 1 ? unit / job.blocks : unit;
        if (thread < job.slots && unit == index * job.blocks)
            owners[index * job.slots + thread] = -1;
        if (thread == 0) {
            memory->begin = index * job.tiling.steps;
            memory->turn = turn;
            memory->column = (int)(unit - index * job.blocks) * job.columns;
            memory->has_strands = 0;
        }
        s.t = open_tile(job.tiling, offsets, cut_for(job, offsets, turn, memory->cuts), index,
                        faults, &memory->tile);
        s.column = memory->column;
        s.first_piece =
            s.t.lead > 0 ? (int)(-s.t.lead & ((1 << job.piece_bits) - 1)) : memory->tile.starts[0];
        s.first_row = 0;
        if (s.t.count > 0)
            stage_tile(job, &s, values);
        sync_group();
        s.t.begin = memory->begin;
        turn = memory->turn;
        join_team(job, &s);
        reduce_short_pieces(job, &s);
        sync_group();

        int origin = 0, marks = 0;
        if (memory->has_strands) {
            origin = (int)bv_min(s.first_piece, memory->tile.starts[1]);
            marks = strands_of(job, end_of_pieces(job, &s) - origin - 1) + 1;
        }
        reduce_strands(job, &s, origin, marks);
        sync_group();
        join_strands(job, &s, origin, marks);
        sync_group();
    }
}

/* One level of the tree of a long segment's pieces, whose totals are `stride` pieces apart. */
BV_INLINE void join_pieces(bv_segment_reduce_params job, GLOBAL const void *offsets,
                           GLOBAL const int64_t *owners, GLOBAL total *partials, int64_t stride,
                           GLOBAL void *out, GLOBAL bv_faults *faults) {
    enum { AT_ONCE = 64 / TOTAL_BYTES };
    const int64_t span = BV_JOINED_PIECES * stride;
    for (int64_t i = thread_index(); i < job.tiling.tiles * job.slots * job.width;
         i += thread_count()) {
        const int64_t slot = i / job.width, segment = owners[slot];
        if (segment < 0)
            continue;
        const int64_t begin = start_of(job.tiling.bounds, offsets, segment),
                      rows = start_of(job.tiling.bounds, offsets, segment + 1) - begin;
        const int64_t count = ((rows - 1) >> job.piece_bits) + 1,
                      which = slot / 2 - ((begin + job.tiling.cost * segment) >> job.piece_bits);
        if (count <= stride || (which & (span - 1)) != 0)
            continue;
        const int column = (int)(i - slot * job.width);
        const int64_t end = bv_min(count - which, span);
        GLOBAL const total *later = partials + (slot & -2) * job.width + column;
        total t = partials[i];
        for (int64_t next = stride; next < end; next += AT_ONCE * stride) {
            total parts[AT_ONCE];
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++) {
                parts[k] = neutral_total(job);
                if (next + k * stride < end)
                    parts[k] = later[2 * (next + k * stride) * job.width];
            }
            BV_UNROLL
            for (int k = 1; k < AT_ONCE; k++)
                parts[0] = combine(job, job.sums, parts[0], parts[k]);
            t = combine(job, job.sums, t, parts[0]);
        }
        if (count > span)
            partials[i] = t;
        else
            store_result(job, out, segment, column, t, rows, faults);
    }
}
