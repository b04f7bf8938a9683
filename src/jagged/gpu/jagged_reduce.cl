/* Segment reductions. A group takes the pieces that start in a tile, and some columns of them. A
 * team of threads, one for each of those columns, takes a strand. */
#include "jagged/gpu/totals.h"

/* A thread has so many strands, and rows of each, on their way. Strands and rows are equally good
 * at that, so tiny segments keep memory as busy as giant ones. */
enum { STRANDS = 4, DEPTH = 4, SHORT_PIECE = 2 * BV_STRAND_ROWS, JOINED_STRANDS = 16 };

/* Rows count from the tile's first step, without those that follow segments. */
typedef struct strand {
    int row, end, stride;
} strand;

/* A thread's part in a tile. */
typedef struct share {
    tile t;
    int team, teams, lane, column;
    int first_piece; /* of the first segment that starts in the tile */
    GLOBAL const char *values;
    GLOBAL void *out;
    GLOBAL total *partials;
    GLOBAL int64_t *owners;
    GLOBAL bv_faults *faults;
    LOCAL bv_reduce_memory *memory;
    LOCAL total *totals;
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

/* `size` and `sums` are constants. */
BV_INLINE void fold_as(int size, bool sums, bv_segment_reduce_params job, GLOBAL const char *values,
                       strand *strands, total *totals) {
    BV_ROLLED
    for (bool goes_on = true; goes_on;) {
        value_bits bits[STRANDS][DEPTH];
        goes_on = false;
        BV_UNROLL
        for (int k = 0; k < STRANDS; k++) {
            BV_UNROLL
            for (int d = 0; d < DEPTH; d++) {
                bits[k][d] = sums ? 0 : (value_bits)job.neutral;
                if (strands[k].row < strands[k].end)
                    bits[k][d] = (value_bits)load_bits(
                        values + (int64_t)strands[k].row * job.row_bytes, size, 0);
                strands[k].row += strands[k].stride;
            }
            goes_on |= strands[k].row < strands[k].end;
        }
        BV_UNROLL
        for (int k = 0; k < STRANDS; k++) {
            BV_UNROLL
            for (int d = 0; d < DEPTH; d++)
                totals[k] = combine(job, sums, totals[k], total_of(job.type, size, bits[k][d]));
        }
    }
}

BV_INLINE void fold(bv_segment_reduce_params job, GLOBAL const char *values, strand *strands,
                    total *totals) {
    const bool is_large = SMALL_VALUE == LARGE_VALUE || value_size(job) == LARGE_VALUE;
    BV_UNROLL
    for (int k = 0; k < STRANDS; k++)
        totals[k] = neutral_total(job);
    if (is_large && job.sums)
        fold_as(LARGE_VALUE, true, job, values, strands, totals);
    else if (job.sums)
        fold_as(SMALL_VALUE, true, job, values, strands, totals);
    else if (is_large)
        fold_as(LARGE_VALUE, false, job, values, strands, totals);
    else
        fold_as(SMALL_VALUE, false, job, values, strands, totals);
}

/* Only a segment's last piece can be short, and then it is one strand. */
BV_INLINE void reduce_short_pieces(bv_segment_reduce_params job, const share *s) {
    for (int first = s->team; first < s->t.count; first += STRANDS * s->teams) {
        strand strands[STRANDS];
        total totals[STRANDS];
        BV_UNROLL
        for (int k = 0; k < STRANDS; k++) {
            const int j = first + k * s->teams;
            strands[k].row = strands[k].end = strands[k].stride = 0;
            if (j >= s->t.count)
                continue;
            const piece p = piece_at(job, s, j, end_of(job, s, j) - 1);
            if (end_of(job, s, j) - first_piece_of(s, j) >= SHORT_PIECE)
                s->memory->has_strands = 1;
            if (p.begin < job.tiling.steps && p.rows < SHORT_PIECE && (p.rows > 0 || p.is_whole)) {
                strands[k].row = p.begin - job.tiling.cost * j;
                strands[k].end = strands[k].row + p.rows;
                strands[k].stride = 1;
            }
        }
        fold(job, s->values, strands, totals);
        BV_UNROLL
        for (int k = 0; k < STRANDS; k++) {
            const int j = first + k * s->teams;
            if (strands[k].stride)
                finish_piece(job, s, j, piece_at(job, s, j, end_of(job, s, j) - 1), totals[k]);
        }
    }
}

/* The other pieces are found by marks, one for every 8 steps: a piece has a mark for each of its
 * strands, and perhaps one more. The note of a mark has the segment, the strands, and which. */
BV_INLINE int note_of(int segment, int strands, int which) {
    return segment << 17 | strands << 8 | which;
}
BV_INLINE int noted_segment(int note) { return note >> 17; }
BV_INLINE int noted_strands(int note) { return note >> 8 & 511; }
BV_INLINE int noted_strand(int note) { return note & 255; }

BV_INLINE void reduce_strands(bv_segment_reduce_params job, const share *s, int origin, int marks) {
    for (int first = s->team; first < marks; first += STRANDS * s->teams) {
        strand strands[STRANDS];
        total totals[STRANDS];
        BV_UNROLL
        for (int k = 0; k < STRANDS; k++) {
            const int mark = first + k * s->teams, at = origin + mark * BV_STRAND_ROWS;
            const int j = segment_at(s->memory->tile.starts, s->t.count, 0, at);
            const piece p = piece_at(job, s, j, at);
            const int count = p.rows / BV_STRAND_ROWS, which = (at - p.begin) / BV_STRAND_ROWS;
            const bool is_used = mark < marks && p.rows >= SHORT_PIECE && which < count;
            const int row = p.begin - job.tiling.cost * j;
            strands[k].row = row + which;
            strands[k].end = is_used ? row + p.rows : strands[k].row;
            strands[k].stride = is_used ? count : 0;
            if (mark < marks && s->lane == 0)
                s->memory->notes[mark] = is_used ? note_of(j, count, which) : 0;
        }
        fold(job, s->values, strands, totals);
        BV_UNROLL
        for (int k = 0; k < STRANDS; k++)
            if (strands[k].stride)
                s->totals[(first + k * s->teams) * job.columns + s->lane] = totals[k];
    }
}

/* One level of the tree, whose totals are `stride` strands apart. */
BV_INLINE void join_strands(bv_segment_reduce_params job, const share *s, int origin, int marks,
                            int stride) {
    for (int mark = s->team; mark < marks; mark += s->teams) {
        const int note = s->memory->notes[mark], count = noted_strands(note);
        const int which = noted_strand(note), span = JOINED_STRANDS * stride;
        if (count <= stride || (which & (span - 1)) != 0)
            continue;
        LOCAL total *totals = s->totals + mark * job.columns + s->lane;
        const int end = count - which < span ? count - which : span, j = noted_segment(note);
        total t = totals[0];
        BV_ROLLED
        for (int next = stride; next < end; next += stride)
            t = combine(job, job.sums, t, totals[next * job.columns]);
        if (count > span)
            totals[0] = t;
        else
            finish_piece(job, s, j, piece_at(job, s, j, origin + mark * BV_STRAND_ROWS), t);
    }
}

/* `owners` gets the segment of each slot that has a result in `partials`, and -1 for the others. */
BV_INLINE void reduce_tiles(bv_segment_reduce_params job, GLOBAL const void *offsets,
                            GLOBAL const int64_t *cuts, GLOBAL const char *RESTRICT values,
                            GLOBAL void *RESTRICT out, GLOBAL total *RESTRICT partials,
                            GLOBAL int64_t *owners, GLOBAL bv_faults *faults,
                            LOCAL bv_reduce_memory *memory) {
    const int thread = thread_in_group(), team = thread / job.columns;
    const int most_rows = 1 << job.piece_bits;
    share s;
    s.teams = THREADS / job.columns;
    s.lane = thread - team * job.columns;
    s.out = out;
    s.partials = partials;
    s.owners = owners;
    s.faults = faults;
    s.memory = memory;
    s.totals = (LOCAL total *)(memory + 1);
    for (int64_t unit = group_index(); unit < job.tiling.tiles * job.blocks;
         unit += group_count()) {
        const int64_t index = unit / job.blocks;
        s.column = (int)(unit - index * job.blocks) * job.columns + s.lane;
        s.team = team < s.teams && s.column < job.width ? team : BV_TILE_STRANDS; /* or idle */
        if (thread < BV_TILE_SLOTS && unit == index * job.blocks)
            owners[index * BV_TILE_SLOTS + thread] = -1;
        if (thread == 0)
            memory->has_strands = 0;
        s.t = open_tile(job.tiling, offsets, cuts, index, faults, &memory->tile);
        s.first_piece = s.t.lead > 0 ? (int)(-s.t.lead & (most_rows - 1)) : memory->tile.starts[0];
        s.values = values + (s.t.begin - job.tiling.cost * s.t.segment) * job.row_bytes +
                   s.column * value_size(job);
        reduce_short_pieces(job, &s);
        sync_group();

        int origin = 0, marks = 0;
        if (memory->has_strands) {
            const piece last = piece_at(job, &s, s.t.count - 1, job.tiling.steps - 1);
            origin = (int)bv_min(s.first_piece, memory->tile.starts[1]);
            marks = (last.begin + last.rows - origin + BV_STRAND_ROWS - 1) / BV_STRAND_ROWS;
        }
        reduce_strands(job, &s, origin, marks);
        sync_group();
        join_strands(job, &s, origin, marks, 1);
        sync_group();
        join_strands(job, &s, origin, marks, JOINED_STRANDS);
        sync_group();
    }
}

/* One level of the tree of a long segment's pieces, whose totals are `stride` pieces apart. */
BV_INLINE void join_pieces(bv_segment_reduce_params job, GLOBAL const void *offsets,
                           GLOBAL const int64_t *owners, GLOBAL total *partials, int64_t stride,
                           GLOBAL void *out, GLOBAL bv_faults *faults) {
    enum { AT_ONCE = 64 / TOTAL_BYTES };
    const int64_t span = BV_JOINED_PIECES * stride;
    for (int64_t i = thread_index(); i < job.tiling.tiles * BV_TILE_SLOTS * job.width;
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
