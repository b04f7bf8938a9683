#include "recommender/parts.h"

bevel_status bv_take_parts(bevel_context *context, bv_model_parts *p) {
    BV_TRY(bv_scratch_take(context, p->feature_count, sizeof *p->features, &p->features));
    BV_TRY(bv_scratch_take(context, p->feature_count, sizeof(int64_t), &p->table_of_feature));
    return bv_scratch_take(context, bv_dlrm_layer_count(&p->dlrm), sizeof *p->dlrm.layers,
                           &p->dlrm.layers);
}

static bevel_status check_feature(bevel_context *context, const bv_model_parts *p, int64_t index) {
    const bevel_model_feature *f = &p->features[index];
    if ((unsigned)f->pooling > (p->is_dlrm ? BEVEL_POOL_MAX : BEVEL_POOL_NONE))
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "pooling is %d, expected %s", f->pooling,
                       p->is_dlrm ? "a sum, a mean or a maximum" : "a bevel_pooling");
    /* The pooled features are looked up together. */
    if (f->pooling == BEVEL_POOL_MAX && p->weighted)
        return BV_FAIL(context, BEVEL_ERROR_VALUE, "a weighted model cannot pool by a maximum");
    return bv_find_model_table(context, &p->tables, f->table, &p->table_of_feature[index]);
}

bevel_status bv_check_parts(bevel_context *context, bv_model_parts *p) {
    for (int64_t i = 0; i < p->feature_count; i++) {
        BV_TRY(bv_require(context, p->features[i].key, "a feature's key"));
        BV_TRY(bv_blame(context, check_feature(context, p, i), "feature", p->features[i].key));
    }
    return p->is_dlrm ? bv_check_dlrm(context, &p->tables, p->feature_count, &p->dlrm) : BEVEL_OK;
}
