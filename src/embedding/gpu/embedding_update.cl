/* Sums each row's contributions and updates it, with the formulas and the order of the CPU. */
#include "gpu/dialect/quads.h"

#include "core/philox.h"
#include "embedding/gpu/step_params.h"
#include "embedding/rounding.h"

typedef GLOBAL const bv_gpu_trained *table_pointer;

typedef struct sources {
    GLOBAL const uint64_t *keys;
    GLOBAL const bv_gpu_contribution *contributions;
    GLOBAL const float *gradients;
    GLOBAL const int32_t *winners;
} sources;

/* A refused step has none. */
BV_INLINE int contribution_count(bv_gpu_update job, GLOBAL const int64_t *known_count,
                                 GLOBAL const uint32_t *refusals) {
    return refusals[BV_BAD_BATCH] | refusals[BV_BAD_ID] ? 0 : key_count(job.most, known_count);
}

/* The launch's only table that may have that rank. */
BV_INLINE table_pointer table_for(bv_gpu_update job, table_pointer tables, int64_t rank) {
    for (int count = job.tables; count > 1; count -= count >> 1)
        tables += tables[count >> 1].first_key <= rank ? count >> 1 : 0;
    return tables;
}

BV_INLINE bool has_rank(table_pointer t, int64_t rank) {
    return (uint64_t)(rank - t->first_key) < (uint64_t)t->rows;
}

/* Past the keys of that rank, which the one at `begin` has. Most runs are short, so it gallops. */
BV_INLINE int end_of_run(bv_gpu_update job, GLOBAL const uint64_t *keys, int begin, int count,
                         int64_t rank) {
    int step = 1;
    for (; step < count - begin && rank_of(keys[begin + step], job.index_bits) == rank; step *= 2)
        begin += step;
    return first_of_rank(keys, job.index_bits, begin + 1, (int)bv_min(begin + step, count),
                         rank + 1);
}

/* ---- Sums ---- */

/* `by_vectors` is a constant. */
BV_INLINE void add_contribution(bool by_vectors, bv_gpu_update job, sources in, int at, int column,
                                int columns, float *sums) {
    const bv_gpu_contribution c = in.contributions[index_of(in.keys[at], job.index_bits)];
    const int64_t first = c.gradient + column;
    float x[4];
    if (by_vectors)
        load_float_quad(in.gradients, BV_F32, first, x);
    BV_UNROLL
    for (int i = 0; i < 4; i++) {
        if (!by_vectors)
            x[i] = i < columns && (c.place < 0 || in.winners[first + i] == c.place)
                       ? in.gradients[first + i]
                       : 0;
        sums[i] = fmaf(c.weight, x[i], sums[i]);
    }
}

/* Of a thread's four columns, for the piece that starts at `begin`. */
BV_INLINE void sum_piece(bv_gpu_update job, sources in, int begin, int end, int column, int columns,
                         float *sums) {
    end = (int)bv_min(end, begin + BV_PIECE_IDS);
    sums[0] = sums[1] = sums[2] = sums[3] = 0;
    if (job.sums_vectors) {
        BV_UNROLL_BY(4)
        for (int at = begin; at < end; at++)
            add_contribution(true, job, in, at, column, columns, sums);
    } else {
        BV_ROLLED
        for (int at = begin; at < end; at++)
            add_contribution(false, job, in, at, column, columns, sums);
    }
}

BV_INLINE int quads_in_row(bv_gpu_update job) { return job.blocks << job.team_bits; }

/* A popular row has later pieces. As in a lookup, at most one starts in each window of the keys,
 * and its row has the window's first key. `partials` is [windows][quads of a row]. */
BV_INLINE void sum_later_pieces(bv_gpu_update job, table_pointer tables,
                                GLOBAL const int64_t *known_count, GLOBAL const uint32_t *refusals,
                                GLOBAL const uint64_t *RESTRICT keys,
                                GLOBAL const bv_gpu_contribution *RESTRICT contributions,
                                GLOBAL const float *RESTRICT gradients,
                                GLOBAL const int32_t *RESTRICT winners,
                                GLOBAL float *RESTRICT partials) {
    const sources in = {keys, contributions, gradients, winners};
    const int count = contribution_count(job, known_count, refusals), quads = quads_in_row(job);
    for (int64_t i = quads + thread_index(); i < bv_ceil_div(count, BV_PIECE_IDS) * quads;
         i += thread_count()) {
        const int at = (int)(i / quads) * BV_PIECE_IDS, column = (int)(i % quads) * 4;
        const int64_t rank = rank_of(keys[at], job.index_bits);
        table_pointer t = table_for(job, tables, rank);
        if (!has_rank(t, rank) || column >= t->dim || rank_of(keys[at - 1], job.index_bits) != rank)
            continue;
        const int end = end_of_run(job, keys, at, count, rank);
        const int start = first_of_rank(keys, job.index_bits, 0, at, rank);
        float sums[4];
        sum_piece(job, in, at + ((start - at) & (BV_PIECE_IDS - 1)), end, column, t->dim - column,
                  sums);
        store_float_quad(partials, BV_F32, 4 * i, sums);
    }
}

/* ---- A thread's four columns of a row, or of its state ---- */

typedef struct quad_place {
    GLOBAL char *first;
    int64_t step;
    int type, access, columns;
} quad_place;

BV_INLINE void load_quad(quad_place p, float *x) {
    const int size = p.type == BV_F32 ? 4 : 2;
    if (p.access == BV_BY_VECTORS) {
        load_float_quad(p.first, p.type == BV_F32 ? BV_F32 : p.type & BV_HALVES, 0, x);
        return;
    }
    uint32_t bits[4] = {0, 0, 0, 0};
    if (p.access == BV_BY_ELEMENTS) {
        BV_UNROLL
        for (int c = 0; c < 4; c++)
            if (c < p.columns)
                bits[c] = (uint32_t)load_bits(p.first + c * p.step, size, 0);
    }
    BV_ROLLED
    for (int i = p.access == BV_BY_BYTES ? size : 0; i-- > 0;) {
        BV_UNROLL
        for (int c = 0; c < 4; c++)
            bits[c] = bits[c] << 8 | (c < p.columns ? (uint8_t)p.first[c * p.step + i] : 0);
    }
    BV_UNROLL
    for (int c = 0; c < 4; c++)
        x[c] = size == 4 ? bv_bits_float(bits[c]) : from_half(p.type, bits[c]);
}

BV_INLINE void store_quad(quad_place p, const float *x) {
    const int size = p.type == BV_F32 ? 4 : 2;
    if (p.access == BV_BY_VECTORS) {
        store_float_quad(p.first, p.type == BV_F32 ? BV_F32 : p.type & BV_HALVES, 0, x);
        return;
    }
    BV_UNROLL
    for (int c = 0; c < 4; c++) {
        const uint32_t bits = size == 4          ? bv_float_bits(x[c])
                              : p.type == BV_F16 ? to_f16(x[c])
                                                 : bv_to_bf16(x[c]);
        if (c < p.columns && p.access == BV_BY_ELEMENTS)
            store_bits(p.first + c * p.step, size, 0, bits);
        BV_ROLLED
        for (int i = 0; c < p.columns && p.access == BV_BY_BYTES && i < size; i++)
            p.first[c * p.step + i] = (char)(bits >> 8 * i);
    }
}

/* ---- Updates ---- */

/* A team's row. Unless its first contribution is the team's, `dim` is 0. */
typedef struct task {
    table_pointer t;
    int64_t row;
    int dim, begin, end;
} task;

BV_INLINE task task_at(bv_gpu_update job, table_pointer tables, GLOBAL const uint64_t *keys,
                       int count, int at) {
    const int own = (int)bv_min(at, count - 1);
    const int64_t rank = rank_of(keys[own], job.index_bits),
                  before = rank_of(keys[own > 0 ? own - 1 : 0], job.index_bits);
    table_pointer t = table_for(job, tables, rank);
    const bool leads = at < count && (at == 0 || before != rank) && has_rank(t, rank);
    const task found = {t, rank - t->first_key, leads ? t->dim : 0, at,
                        leads ? end_of_run(job, keys, at, count, rank) : at};
    return found;
}

BV_INLINE quad_place weights_at(task k, GLOBAL char *tables, int column) {
    const quad_place p = {tables + k.t->table + k.row * k.t->row_stride +
                              column * k.t->column_stride,
                          k.t->column_stride, k.t->type, k.t->access, k.dim - column};
    return p;
}

/* `skipped` values of a row's state come before its column 0. */
BV_INLINE quad_place state_at(task k, GLOBAL char *states, int skipped, int column) {
    const quad_place p = {
        states + k.t->state + 4 * (k.row * k.t->state_width + skipped + column), 4, BV_F32,
        k.t->state_access == BV_BY_VECTORS ? BV_BY_VECTORS : BV_BY_ELEMENTS, k.dim - column};
    return p;
}

BV_INLINE void join_later_pieces(bv_gpu_update job, task k, GLOBAL const float *partials,
                                 int column, float *sums) {
    joined totals[4] = {sums[0], sums[1], sums[2], sums[3]};
    BV_UNROLL_BY(2)
    for (int at = k.begin + BV_PIECE_IDS; at < k.end; at += BV_PIECE_IDS) {
        load_float_quad(partials, BV_F32,
                        4 * (int64_t)(at / BV_PIECE_IDS) * quads_in_row(job) + column, sums);
        BV_UNROLL
        for (int c = 0; c < 4; c++)
            totals[c] += sums[c];
    }
    BV_UNROLL
    for (int c = 0; c < 4; c++)
        sums[c] = (float)totals[c];
}

/* The weights and their gradient, both after decay. */
BV_INLINE void load_columns(bv_gpu_update job, sources in, GLOBAL const float *partials, task k,
                            GLOBAL char *tables, int column, float *w, float *g) {
    load_quad(weights_at(k, tables, column), w);
    sum_piece(job, in, k.begin, k.end, column, k.dim - column, g);
    if (k.end - k.begin > BV_PIECE_IDS)
        join_later_pieces(job, k, partials, column, g);
    BV_UNROLL
    for (int c = 0; c < 4; c++) {
        w[c] *= job.shrink;
        g[c] = job.decay != 0 ? fmaf(job.decay, w[c], g[c]) : g[c];
    }
}

/* The CPU's sum of squares. A team's first four threads each have four of its chains, and all have
 * the `rest`, which is the columns past the last whole 16. */
typedef struct squares {
    float chains[4], rest;
} squares;

/* `block` has the team's `width` gradients from column `first`. */
BV_INLINE void add_squares(LOCAL const float *block, int first, int width, int dim, int member,
                           squares *s) {
    const int whole = (dim & -BV_DOT_CHAINS) - first, end = (int)bv_min(dim - first, width);
    for (int i = 4 * member; member < 4 && i < whole && i < width; i += BV_DOT_CHAINS) {
        const float4 x = *(LOCAL const float4 *)(block + i);
        s->chains[0] = fmaf(x.x, x.x, s->chains[0]);
        s->chains[1] = fmaf(x.y, x.y, s->chains[1]);
        s->chains[2] = fmaf(x.z, x.z, s->chains[2]);
        s->chains[3] = fmaf(x.w, x.w, s->chains[3]);
    }
    BV_ROLLED
    for (int i = whole; i >= 0 && i < end; i++)
        s->rest = fmaf(block[i], block[i], s->rest);
}

BV_INLINE float join_chains(LOCAL const float4 *chains) {
    const float4 a = chains[0], b = chains[1], c = chains[2], d = chains[3];
    return (((a.x + c.x) + (b.x + d.x)) + ((a.z + c.z) + (b.z + d.z))) +
           (((a.y + c.y) + (b.y + d.y)) + ((a.w + c.w) + (b.w + d.w)));
}

/* As bv_draw_noise, and the CPU's rounding. */
BV_INLINE void round_columns(bv_gpu_update job, task k, int column, float *w) {
    const int64_t row = k.t->first_row + k.row;
    const bool is_f16 = k.t->type == BV_F16, is_upper = column % BV_NOISE_PER_BLOCK != 0;
    uint32_t words[4] = {(uint32_t)row, job.noise_step,
                         (uint32_t)(row >> 32 << 16 | column / BV_NOISE_PER_BLOCK), k.t->id};
    if (job.dithers)
        bv_philox(job.seed, words);
    BV_UNROLL
    for (int c = 0; c < 4; c++) {
        const uint16_t noise =
            (uint16_t)((is_upper ? words[2 + c / 2] : words[c / 2]) >> c % 2 * 16);
        if (job.dithers)
            w[c] = is_f16 ? bv_dither_f16(w[c], noise) : bv_dither_bf16(w[c], noise);
        else
            w[c] =
                bv_bits_float(bv_saturated_bits(w[c], is_f16 ? BV_LARGEST_F16 : BV_LARGEST_BF16));
    }
}

/* `rate` includes a row-wise state. */
BV_INLINE void update_columns(bv_gpu_update job, task k, GLOBAL char *tables, GLOBAL char *states,
                              int column, float rate, float *w, const float *g) {
    const bool has_own_squares = job.has_squares && !job.is_rowwise;
    const quad_place squares_place = state_at(k, states, job.has_mean ? k.dim : 0, column);
    float direction[4] = {g[0], g[1], g[2], g[3]}, h[4] = {0, 0, 0, 0};
    if (has_own_squares)
        load_quad(squares_place, h);
    if (job.has_mean) {
        load_quad(state_at(k, states, 0, column), direction);
        BV_UNROLL
        for (int c = 0; c < 4; c++)
            direction[c] = fmaf(job.mean_share, g[c] - direction[c], direction[c]);
        store_quad(state_at(k, states, 0, column), direction);
    }
    if (has_own_squares) {
        BV_UNROLL
        for (int c = 0; c < 4; c++) {
            h[c] = job.has_mean ? fmaf(job.square_share, fmaf(g[c], g[c], -h[c]), h[c])
                                : fmaf(g[c], g[c], h[c]);
            direction[c] /= sqrtf(h[c]) + job.epsilon;
        }
        store_quad(squares_place, h);
    }
    BV_UNROLL
    for (int c = 0; c < 4; c++)
        w[c] = fmaf(-rate, direction[c], w[c]);
    if (k.t->type != BV_F32)
        round_columns(job, k, column, w);
    store_quad(weights_at(k, tables, column), w);
}

/* There is a team for each contribution, and that of a row's first does the work. A row-wise state
 * needs the whole gradient first, so a row of several blocks is then summed twice. */
BV_INLINE void update_rows(bv_gpu_update job, table_pointer trained,
                           GLOBAL const int64_t *known_count, GLOBAL const uint32_t *refusals,
                           GLOBAL const uint64_t *RESTRICT keys,
                           GLOBAL const bv_gpu_contribution *RESTRICT contributions,
                           GLOBAL const float *RESTRICT gradients,
                           GLOBAL const int32_t *RESTRICT winners,
                           GLOBAL const float *RESTRICT partials, GLOBAL char *tables,
                           GLOBAL char *states, LOCAL float4 *quads) {
    const sources in = {keys, contributions, gradients, winners};
    const int count = contribution_count(job, known_count, refusals);
    const int teams = WAVE >> job.team_bits, width = 4 << job.team_bits;
    for (int64_t first = wave_index() * teams; first < count; first += wave_count() * teams) {
        const int thread = afresh(thread_in_group()), member = thread & (width / 4 - 1);
        LOCAL float4 *team_quads = quads + (thread - member);
        const task k = task_at(job, trained, keys, count,
                               (int)first + ((thread & (WAVE - 1)) >> job.team_bits));
        GLOBAL float *row_state =
            (GLOBAL float *)state_at(k, states, k.t->state_width - 1, 0).first;
        float w[4] = {0, 0, 0, 0}, g[4] = {0, 0, 0, 0}, rate = job.rate;
        float h = job.is_rowwise && k.dim > 0 ? *row_state : 0;
        squares s = {{0, 0, 0, 0}, 0};
        for (int block = 0; block < (job.is_rowwise ? job.blocks : 0); block++) {
            if (block * width + 4 * member < k.dim)
                load_columns(job, in, partials, k, tables, block * width + 4 * member, w, g);
            team_quads[member] = make_float4(g[0], g[1], g[2], g[3]);
            sync_wave();
            add_squares((LOCAL const float *)team_quads, block * width, width, k.dim, member, &s);
            sync_wave();
        }
        team_quads[member] = make_float4(s.chains[0], s.chains[1], s.chains[2], s.chains[3]);
        sync_wave();
        if (job.is_rowwise && k.dim > 0) {
            const float mean = (join_chains(team_quads) + s.rest) / (float)k.dim;
            h = job.has_mean ? fmaf(job.square_share, mean - h, h) : h + mean;
            rate /= sqrtf(h) + job.epsilon;
            if (member == 0)
                *row_state = h;
        }
        BV_ROLLED
        for (int column = 4 * member; column < k.dim; column += width) {
            if (!job.is_rowwise || job.blocks > 1)
                load_columns(job, in, partials, k, tables, column, w, g);
            update_columns(job, k, tables, states, column, rate, w, g);
        }
        sync_wave();
    }
}
