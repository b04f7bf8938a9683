/* What conversion to int8 asks of each family of layers.
 *
 * A layer is a float node with weights. Its family lists the int8 forms that it can take, and
 * rewrites it to any of them. The search measures them on samples, and keeps float as the last
 * resort. Then the families' handovers join neighbouring layers.
 *
 * The same samples must give the same network anywhere, so nothing here may depend on the tier,
 * the threads or libm's transcendental functions. */
#pragma once

#include "network/passes/layer.h"

enum { BV_MOST_FORMS = 8 };

/* What the samples showed of a float32 value. */
typedef struct bv_statistics {
    double elements; /* in an average run */
    float low, high; /* the extremes, widened to hold 0 */
    /* The range to give 256 codes, which holds 0 and may clip rare values. */
    float clipped_low, clipped_high;
} bv_statistics;

/* Of each channel of a layer's input. */
typedef struct bv_channel_statistics {
    int64_t count;
    const float *low, *high; /* widened to hold 0 */
    const float *mean, *mean_square;
    /* The range to give 256 codes. It leaves room for inputs unlike the samples. */
    const float *safe_low, *safe_high;
} bv_channel_statistics;

typedef struct bv_float_layer {
    const bv_node *node; /* in the float network, where its neighbours can be seen */
    /* Its input comes from the network's own floats with no layer or norm between, so its columns
     * may have any scales. */
    bool reads_raw_input;
    bool is_last; /* its result reaches an output with no layer between */
    /* Of input 0 and output 0. NULL without samples, and the first two for a table. `channels`
     * is also NULL where the samples are too few or not typical. */
    const bv_statistics *input;
    const bv_channel_statistics *channels;
    const bv_statistics *output;
    const bv_node *last_layer; /* of the whole network */
} bv_float_layer;

typedef struct bv_form {
    const char *name; /* a literal for summaries, such as "static" or "per row" */
    int variant;      /* for the family's own use */
    /* Estimated nanoseconds of an average run on one x86 core. It is read only with samples. */
    double cost;
    bool is_calibrated; /* it relies on the samples' ranges or means */
    bool is_safe;       /* it withstands outliers, so this layer may take it unmeasured */
} bv_form;

/* From the fastest form to the finest. Without samples, a layer takes the first that is safe. */
typedef struct bv_ladder {
    bv_form forms[BV_MOST_FORMS];
    int count;
    double float_cost;  /* forms that cost as much are passed over */
    const char *reason; /* a literal that says why there is no form, or no safe one */
} bv_ladder;

/* The statistics of a network's values. */
typedef struct bv_observations bv_observations;

typedef struct bv_layer_family {
    /* Whether the node is one of its layers. It may come from a damaged file. */
    bool (*has_layer)(const bv_node *node);
    int channel_axis; /* of input 0: 1 or -1. With 0 that input is a table, and is not observed */

    /* `ladder` starts as zeros. */
    bevel_status (*list_forms)(bevel_context *context, const bv_float_layer *layer,
                               bv_ladder *ladder);

    /* `node` is a copy of layer->node, alone in a graph: its inputs are constants or have no
     * producer. This rewrites it in place, and may insert nodes before it. Scratch is given back
     * afterwards, and equal constants of several layers are merged. */
    bevel_status (*rewrite)(const bv_rewriter *r, const bv_float_layer *layer, const bv_form *form,
                            bv_node *node);

    /* A pass over each graph once all layers have their forms; or NULL. What it leaves unused is
     * pruned. It runs for each network that the search tries, so it should be quick, and it must
     * not write to constants, which are borrowed. The search measures a layer among float
     * neighbours, so roundings that a handover adds should be few and small. `seen` is NULL without
     * samples. */
    bevel_status (*hand_over)(const bv_rewriter *r, const bv_observations *seen);

    /* Adds to each of `count` input channels the sum of its squared weights; or NULL. */
    void (*weigh_channels)(const bv_node *node, int64_t count, double *squares);
} bv_layer_family;

/* families.c lists them, in the order of their handovers, and ends with NULL. */
extern const bv_layer_family *const bv_layer_families[];

/* For any edge that the float network has too. NULL for others, for constants, where a value was
 * never computed or not finite, and if `seen` is NULL. */
const bv_statistics *bv_statistics_of(const bv_observations *seen, const bv_edge *edge);
/* Along axis 1, for input 0 and output 0 of the layers whose channel_axis that is; or NULL. */
const bv_channel_statistics *bv_channel_statistics_of(const bv_observations *seen,
                                                      const bv_edge *edge);
