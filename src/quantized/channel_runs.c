#include "quantized/channel_runs.h"

#include "core/context.h"
#include "quantized/kernels/codes.h"

enum { SHORTEST_PLANE = 64, SIZE = 4 };

bv_channel_runs bv_channel_runs_of(bv_split_shape shape, int64_t longest) {
    const int64_t period = shape.count * shape.inner, elements = shape.outer * period;
    if (shape.inner >= SHORTEST_PLANE || shape.outer == 1 || elements == 0)
        return (bv_channel_runs){elements, shape.inner, shape.count, 0};
    const int64_t repeats = bv_clamp(longest / period, 1, shape.outer);
    return (bv_channel_runs){elements, repeats * period, 1, repeats};
}

static void fill(const char *constant, int64_t count, char *to) {
    uint32_t word;
    memcpy(&word, constant, SIZE);
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * SIZE, &word, SIZE);
}

void bv_repeat_channels(const void *constants, bv_split_shape shape, int64_t repeats, void *to) {
    const int64_t plane = shape.inner * SIZE, period = shape.count * plane;
    if (shape.inner == 1)
        memcpy(to, constants, period);
    else
        for (int64_t c = 0; c < shape.count; c++)
            fill((const char *)constants + c * SIZE, shape.inner, (char *)to + c * plane);
    for (int64_t done = 1; done < repeats; done *= 2)
        memcpy((char *)to + done * period, to, bv_min(done, repeats - done) * period);
}

bevel_status bv_expand_channels(bevel_context *context, const bv_channel_runs *runs,
                                bv_split_shape shape, void *pointer) {
    char *constants, *expanded;
    if (!runs->repeats)
        return BEVEL_OK;
    memcpy(&constants, pointer, sizeof constants);
    BV_TRY(bv_scratch_take(context, runs->length + BV_PADDING, SIZE, &expanded));
    bv_repeat_channels(constants, shape, runs->repeats, expanded);
    fill(constants, BV_PADDING, expanded + runs->length * SIZE);
    memcpy(pointer, &expanded, sizeof expanded);
    return BEVEL_OK;
}
