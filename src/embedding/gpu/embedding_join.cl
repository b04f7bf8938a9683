/* What follows the pooling of a lookup. */
#include "gpu/dialect/elements.h"

#include "embedding/gpu/lookup_params.h"

/* A thread joins one column of a long bag's pieces, in their order. */
BV_INLINE void join_bags(bv_gpu_pooling job, feature_pointer features,
                         GLOBAL const void *RESTRICT offsets, GLOBAL const float *RESTRICT partials,
                         GLOBAL const bv_piece_counts *RESTRICT counts,
                         GLOBAL const bv_long_bag *RESTRICT long_bags, GLOBAL void *RESTRICT out) {
    enum { AT_ONCE = 8 };
    const int width = job.widest;
    for (int64_t i = thread_index(); i < job.windows * job.layers * width; i += thread_count()) {
        const int64_t entry = i / width, bag = long_bags[entry].bag;
        if (bag < 0)
            continue;
        feature_pointer f = features + long_bags[entry].feature;
        const int column = (int)(i - entry * width);
        const int64_t begin = start_of(job.bags, offsets, bag), window = begin / BV_PIECE_IDS;
        const int64_t pieces =
            column < f->dim
                ? bv_ceil_div(start_of(job.bags, offsets, bag + 1) - begin, BV_PIECE_IDS)
                : 0;
        joined total = f->takes_max ? bv_bits_float(0xff800000) : 0;
        int64_t rows = 0, counted = 0;
        for (int64_t first = 0; first < pieces; first += AT_ONCE) {
            float x[AT_ONCE];
            bv_piece_counts n[AT_ONCE];
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++) {
                const int64_t which = bv_min(first + k, pieces - 1),
                              slot = slot_of(job, window + which, f->layer, which == 0);
                x[k] = partials[slot * width + column];
                n[k] = counts[slot];
            }
            BV_UNROLL
            for (int k = 0; k < AT_ONCE; k++) {
                if (first + k >= pieces)
                    break;
                total = !f->takes_max ? total + x[k] : x[k] > total || x[k] != x[k] ? x[k] : total;
                rows += n[k].rows;
                counted += n[k].counted;
            }
        }
        if (f->divides)
            total /= (joined)bv_max(counted, 1);
        if (pieces > 0)
            store_column(out, job.out_type, job.rounds_as_fbgemm,
                         f->out + (bag - f->first_bag) * f->out_stride + column,
                         rows > 0 ? (float)total : 0);
    }
}

/* Gives each sample the row of its bag, for inverse indices. A bad one gives zeros. */
BV_INLINE void expand_samples(bv_gpu_pooling job, feature_pointer features,
                              GLOBAL const void *RESTRICT inverse, bool wide, int64_t samples,
                              GLOBAL const void *RESTRICT bags, GLOBAL void *RESTRICT out,
                              int64_t width, GLOBAL bv_faults *faults, int bad_index) {
    const int size = (int)bv_type_size((bv_type)job.out_type);
    const int lanes = job.widest / BV_EXPANDED_COLUMNS;
    for (int64_t i = thread_index(); i < job.features * samples * lanes; i += thread_count()) {
        const int64_t entry = i / lanes, k = entry / samples, sample = entry - k * samples;
        const int lane = (int)(i - entry * lanes);
        feature_pointer f = features + k;
        const int64_t bag = load_index(inverse, wide, f->key * samples + sample);
        const bool is_good = bag >= 0 && bag < f->bags;
        if (!is_good && lane == 0)
            report_fault(faults, bad_index, f->key, sample, bag);
        for (int c = lane; c < f->dim; c += lanes)
            store_bits(out, size, sample * width + f->column + c,
                       is_good ? load_bits(bags, size, f->out + bag * f->out_stride + c) : 0);
    }
}
