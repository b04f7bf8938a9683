/* Conversion to int8, from inside.
 *
 *     calibration.c  cuts samples into pieces, and keeps a few
 *     generated.c    makes stand-ins where there are none
 *     statistics.c   tallies the values of every edge on the pieces that are not held out
 *     ranges.c       widens the ranges of channels, for inputs unlike the samples
 *     layers.c       finds the layers and their forms, and builds the network for any choice
 *     trials.c       measures such a network against the float one
 *     search.h       looks for the fastest choice within max_error
 *     quantize.c     the public call, and its report */
#pragma once

#include "network/int8/forms.h"
#include "network/int8/variant.h"

/* SplitMix64's finalizer. */
static inline uint64_t bv_mix_bits(uint64_t x) {
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

/* ---- statistics.c ---- */

/* Its memory comes from `memory`, which must stay where it is. */
bevel_status bv_begin_observations(bevel_context *context, const bevel_network *network,
                                   bv_scratch *memory, bv_observations **seen);
void bv_end_observations(bv_observations *seen);

/* After a failure, a call with the same `hash` of the inputs tallies only what is left. */
bevel_status bv_observe(bevel_context *context, bv_observations *seen,
                        const bevel_named_tensor *inputs, uint64_t hash);
/* Tallies nothing, and refuses inputs that give a layer a NaN or an infinity. */
bevel_status bv_check_layer_inputs(bevel_context *context, bv_observations *seen,
                                   const bevel_named_tensor *inputs);

/* Turns the tallies so far into statistics, for bv_statistics_of and the next two. */
bevel_status bv_settle_observations(bevel_context *context, bv_observations *seen, bool clips);
const bv_channel_statistics *bv_statistics_along(const bv_observations *seen, const bv_edge *edge,
                                                 int channel_axis);
/* Whether it has had a float32 value. */
bool bv_was_float(const bv_observations *seen, const bv_edge *edge);

/* ---- ranges.c ---- */

/* The statistics cover `rows` values of each channel, from so many `runs`. `importance` has each
 * channel's squared weights in the next layers, or is NULL. */
void bv_widen_ranges(const bv_channel_statistics *channels, int64_t rows, int64_t runs,
                     const double *importance, float *low, float *high);

/* ---- calibration.c ---- */

enum { BV_MOST_PIECES = 1024 };

/* The inputs of one run: a sample, or some rows of one. */
typedef struct bv_piece {
    uint64_t hash;
    int64_t sample, bytes;
    bool is_observed;            /* or else held out */
    bevel_named_tensor inputs[]; /* in the order of the ports. Their shapes and data follow */
} bv_piece;

struct bevel_calibration {
    bv_scratch memory;
    const bevel_network *network;
    bv_observations *seen;
    enum { BV_SPLITTING_UNTRIED, BV_SPLITS, BV_DOES_NOT_SPLIT } splitting;
    int64_t sample_count, dropped_count, piece_count, piece_bytes;
    /* Those of the least hashes, in that order: a uniform choice, without duplicates. */
    bv_piece *pieces[BV_MOST_PIECES];
};

/* Observes the pieces that are not to be held out. Those that are come first. */
bevel_status bv_hold_out(bevel_context *context, bevel_calibration *calibration, int64_t *held_out);

/* Puts the number of a sample before the message of a failure. */
bevel_status bv_blame_sample(bevel_context *context, bevel_status status, int64_t sample);

/* ---- generated.c ---- */

/* Noise in place of samples, for a network with convolutions whose input shapes can be guessed.
 * Otherwise *calibration is NULL. */
bevel_status bv_generate_samples(bevel_context *context, const bevel_network *network,
                                 bevel_calibration **calibration);

/* ---- layers.c ---- */

/* Errors are squared throughout, so that those of different layers add up. */
typedef struct bv_convertible_layer {
    bv_float_layer facts;
    const bv_layer_family *family;
    bv_ladder ladder;
    int form;                /* ladder.count stands for float */
    bevel_network *fragment; /* in the last form that was built */
    int fragment_form;
    /* For each form; NaN until measured. */
    double local_errors[BV_MOST_FORMS];  /* of its own result */
    double probed_errors[BV_MOST_FORMS]; /* of the outputs, with the other layers in float */
    double errors[BV_MOST_FORMS];        /* the same, or the typical ones where outputs jump */
    double gain;                         /* the latest ratio of these to the local ones */
} bv_convertible_layer;

typedef struct bv_conversion {
    bevel_context *context;
    bv_scratch memory;
    const bevel_network *network;
    bevel_quantize_options options;
    bevel_calibration *calibration; /* NULL without samples, and `seen` too */
    bv_observations *seen;
    bool is_generated; /* the samples are stand-ins */
    bool outputs_jump; /* as probes have found */
    int64_t held_out;
    bv_convertible_layer *layers, **layer_of_edge; /* the second by the id of its output */
    int64_t layer_count;
    double float_cost; /* of an average run, in nanoseconds */
    float *errors;     /* of each output, once measured. These are not squared */
    int64_t progress;
} bv_conversion;

/* NULL unless the node is a float layer. */
const bv_layer_family *bv_family_of(const bv_node *node);
/* Its node's, or else that of its result. */
const char *bv_name_of_layer(const bv_node *node);
/* Refuses a network that has nothing to convert. */
bevel_status bv_check_convertible(bevel_context *context, const bevel_network *network);

/* Lists the layers and the forms that they may take, and gives each its fastest. */
bevel_status bv_find_layers(bv_conversion *c);
/* They may then be found again. */
void bv_free_layers(bv_conversion *c);

/* Appends the layer in that form. A layer holds one form at a time, so older variants must go. */
bevel_status bv_splice_form(bv_conversion *c, bv_copier *copier, bv_convertible_layer *layer,
                            int form, bv_edge **output);

/* As bv_copy_network, with the layers in their present forms. */
bevel_status bv_build_variant(bv_conversion *c, const bv_edge_list *more_outputs,
                              bevel_network **variant);

/* ---- trials.c ---- */

typedef struct bv_trials bv_trials;

/* Runs the float network on the pieces that trials will use. */
bevel_status bv_begin_trials(bv_conversion *c, bv_trials **trials);
/* How many of those are held out. */
int64_t bv_held_out_pieces(const bv_trials *trials);

/* Measures the whole network with the layers' present forms, and sets c->errors. *bound is what the
 * worst output's error may be expected to stay under. It stops early once that is over `limit`. */
bevel_status bv_verify(bv_trials *trials, double limit, double *bound);

/* Probes will run on up to `wanted` pieces, those that the last bv_verify found worst. *error is
 * what it found on them. */
bevel_status bv_choose_probe_pieces(bv_trials *trials, int64_t wanted, double *error);

/* The worst output's error. The typical one hardly sees a few large differences. It is scaled to
 * equal the actual one for the forms that bv_choose_probe_pieces saw. */
typedef struct bv_probed {
    double actual, typical;
} bv_probed;

/* Measures the layers' present forms. */
bevel_status bv_probe(bv_trials *trials, bv_probed *error);

/* Sets local_errors[form] of each layer that has such a form. */
bevel_status bv_measure_local_errors(bv_trials *trials, int form);

/* ---- search.c ---- */

/* Where outputs jump, one piece can have most of the error of a dozen, so chance would decide which
 * choice passes. More are then held out, if enough are left to calibrate. */
enum { BV_HELD_OUT_FOR_JUMPS = 24, BV_FEWEST_CALIBRATING = 8 };

/* Gives each layer its form, and sets *wanted to 0. Or it stops, and asks for so many pieces to be
 * held out. */
bevel_status bv_search_forms(bv_conversion *c, int64_t *wanted);

/* ---- quantize.c ---- */

/* Reports that this share of the work is done, and lets the caller stop it. */
bevel_status bv_report_progress(bv_conversion *c, double share);
