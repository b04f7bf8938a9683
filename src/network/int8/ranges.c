/* Static ranges for the channels of a value.
 *
 * A channel's own extremes are a poor range. It detects some feature that the samples may lack, and
 * on other inputs it goes many times as far, though seldom beyond the widest channel. The whole
 * tensor's range is safe, but drowns narrow channels that have large weights. So each channel is
 * widened towards the tensor's range by water-filling: until its rounding adds a common level of
 * noise to the next layer's result, with that level as high as a budget for the noise allows. */
#include <math.h>

#include "network/int8/conversion.h"

typedef struct filling {
    const bv_channel_statistics *channels;
    const double *importance;
    double widest[2]; /* the limits below and above 0 */
    double headroom;
} filling;

static double importance_of(const filling *f, int64_t channel) {
    return f->importance ? f->importance[channel] : 1;
}

/* As a magnitude. */
static double end_at(const filling *f, int64_t channel, int side, double level) {
    const double own = side ? f->channels->high[channel] : -f->channels->low[channel];
    const double importance = importance_of(f, channel);
    return importance > 0 ? fmin(fmax(f->headroom * own, level / sqrt(importance)), f->widest[side])
                          : f->widest[side];
}

/* The variance that 256 codes add to the next layer's results. */
static double noise_at(const filling *f, double level) {
    double sum = 0;
    for (int64_t c = 0; c < f->channels->count; c++) {
        const double step = (end_at(f, c, 0, level) + end_at(f, c, 1, level)) / 255;
        sum += importance_of(f, c) * step * step / 12;
    }
    return sum;
}

/* An extreme that several channels share is a bound, such as ReLU6's. */
static double widest_end(const float *ends, int64_t count, double headroom) {
    float widest = 0;
    int64_t sharers = 0;
    for (int64_t c = 0; c < count; c++) {
        sharers = fabsf(ends[c]) > widest ? 1 : sharers + (fabsf(ends[c]) == widest);
        widest = fmaxf(widest, fabsf(ends[c]));
    }
    return sharers > 1 ? widest : headroom * widest;
}

void bv_widen_ranges(const bv_channel_statistics *channels, int64_t rows, int64_t runs,
                     const double *importance, float *low, float *high) {
    /* The fewer values a channel has shown, the further the next may go. */
    const double headroom = fmin(1 + 8 / sqrt((double)rows), 2);
    const filling f = {channels,
                       importance,
                       {widest_end(channels->low, channels->count, headroom),
                        widest_end(channels->high, channels->count, headroom)},
                       headroom};
    double least = 0, most = 0;
    for (int64_t c = 0; c < channels->count; c++) {
        most = fmax(most, sqrt(importance_of(&f, c)) * fmax(f.widest[0], f.widest[1]));
    }
    /* Small maps come late, where channels stand for whole objects and noise does less harm. */
    const double growth = fmin(1.05 + 12 * sqrt((double)runs / (double)rows), 3);
    const double budget = growth * growth * noise_at(&f, 0);
    for (int step = 0; step < 24; step++) {
        const double level = (least + most) / 2;
        *(noise_at(&f, level) > budget ? &most : &least) = level;
    }
    for (int64_t c = 0; c < channels->count; c++) {
        low[c] = (float)-fmin(end_at(&f, c, 0, least), 0x1p127);
        high[c] = (float)fmin(end_at(&f, c, 1, least), 0x1p127);
    }
}
