/* Skipping padded tokens.
 *
 * A SkipPadding node reads from an attention mask which tokens of [samples, tokens, features] are
 * live, and copies their rows together. Its result is a padded value: its view is that of all the
 * rows, so shapes, reshapes, slices and transpositions go on as ever, but its storage holds only
 * the live ones. Nodes that treat each token alone are planned on those rows, and so is attention,
 * once it has checked that its mask hides the others. A gather checks that it picks live tokens.
 * A JaggedToPadded node gives a padded value too, whose live tokens are the jagged rows.
 *
 * Any other step that would read a padded value fails the plan, which the planner then makes
 * again, skipping less. So nothing is skipped that an output depends on, whatever the graph. */
#pragma once

#include "network/value.h"

typedef enum bv_skipping {
    BV_SKIP_BOTH_ENDS,
    BV_SKIP_TRAILING, /* since something reads each sample's first token, or an empty one's last */
    BV_SKIP_NOTHING,
} bv_skipping;

/* Of one attempt at a plan. */
typedef struct bv_padding_state {
    bv_skipping skipping;
    bool is_asked; /* outputs may be zero at hidden tokens */
    bool has_skipped, has_skipped_first;
    bool failed_a_check; /* of the data, which other inputs of these shapes may pass */
    struct bv_live_tokens *last_jagged; /* or NULL */
} bv_padding_state;

/* One span of each sample. Hidden tokens inside it are computed. */
typedef struct bv_live_tokens {
    int64_t samples, tokens, rows;
    bv_value spans;  /* a bv_jagged_tokens for each sample */
    bv_value hidden; /* boolean [samples][tokens]; left out if only the skipped ones are */
    bool has_first_tokens;
    bv_value checked[2]; /* the biases of the last self-attention, which hide the other tokens */
} bv_live_tokens;

/* What the storage of a padded value stands for. */
typedef struct bv_padded_rows {
    bv_live_tokens *live;
    bv_value rows; /* dense */
    int64_t row_bytes;
    bool are_others_zero;
} bv_padded_rows;

/* Without an axis of samples, which is then -1, that of the tokens runs through them all. */
typedef struct bv_token_axes {
    int sample, token;
} bv_token_axes;

/* ---- planner.c ---- */

bv_padding_state *bv_padding_of(bv_planner *planner);

/* ---- padding.c ---- */

/* NULL unless it is a padded value. */
bv_live_tokens *bv_live_tokens_of(const bv_value *x);

/* Copies the live rows of an ordinary value. They lie along the axis of tokens. */
bevel_status bv_gather_live_rows(bv_planner *planner, const bv_live_tokens *live,
                                 bv_token_axes axes, bv_value *x);
/* From such rows to a padded value. */
bevel_status bv_as_padded(bv_planner *planner, bv_live_tokens *live, bv_token_axes axes,
                          bv_value *x);
/* From any [samples][heads][tokens][size] to [1][heads][rows][size]. */
bevel_status bv_live_rows_of_heads(bv_planner *planner, const bv_live_tokens *live, bv_value *x);

/* Plans a node, some of whose inputs may be padded. */
bevel_status bv_plan_on_live_rows(bv_planner *planner, const bv_node *node, const bv_value *in,
                                  bv_value *out);
/* Makes an output of the network an ordinary value, if it may be one. */
bevel_status bv_restore_padding(bv_planner *planner, bv_value *output);

/* ---- nodes/padding.c ---- */

/* Fails unless the biases, which have the shape of the scores or are left out, hide the skipped
 * keys from the live queries, or with NULL from all. */
bevel_status bv_check_hidden_keys(bv_planner *planner, bv_live_tokens *keys,
                                  const bv_live_tokens *queries, const bv_value *bias,
                                  const bv_value *key_bias);

/* The planner tries again, so users never see this. */
#define BV_PADDING_IS_SEEN(planner)                                                                \
    BV_FAIL(bv_context_of(planner), BEVEL_ERROR_VALUE, "it reads tokens that were skipped")
