#include "dense/attention_mask.h"

typedef struct mask_row {
    const char *data;
    int64_t stride;
} mask_row;

static mask_row row_of(const bv_view *v, int64_t sample, int64_t head, int64_t query) {
    static const float zero = 0;
    if (!v->data)
        return (mask_row){(const char *)&zero, 0};
    return (mask_row){v->data + sample * v->strides[0] + head * v->strides[1] +
                          query * v->strides[2],
                      v->strides[3]};
}

static float bias_at(mask_row a, mask_row b, int64_t key) {
    return *(const float *)(a.data + key * a.stride) + *(const float *)(b.data + key * b.stride);
}

bv_token_span bv_visible_keys(bv_attention_mask mask, int64_t sample, int64_t head,
                              bv_token_span queries, bv_token_span keys, float hiding) {
    bv_token_span visible = {keys.end, keys.begin};
    const int64_t last = bv_mask_varies(mask, 2) ? queries.end : queries.begin + 1;
    const mask_row b = row_of(mask.key_bias, sample, head, 0);
    /* Backwards, since under a causal mask the last query leaves the others nothing to trim. */
    for (int64_t query = bv_min(last, queries.end) - 1; query >= queries.begin; query--) {
        const mask_row a = row_of(mask.bias, sample, head, query);
        int64_t begin = keys.begin, end = keys.end;
        while (begin < end && bias_at(a, b, begin) <= hiding)
            begin++;
        while (bv_max(begin, visible.end) < end && bias_at(a, b, end - 1) <= hiding)
            end--;
        if (begin == end || !(bias_at(a, b, begin) > hiding / 2))
            return keys;
        visible = (bv_token_span){bv_min(visible.begin, begin), bv_max(visible.end, end)};
    }
    return visible;
}
