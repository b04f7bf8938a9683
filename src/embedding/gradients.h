#ifndef BEVEL_EMBEDDING_GRADIENTS_H
#define BEVEL_EMBEDDING_GRADIENTS_H

#include "embedding/plan.h"
#include "embedding/sort.h"

/* Lists what each id of each feature contributes, in that order. Table t has the rows from
 * first_row[t] on, and an id that contributes nothing has the row after all the tables'. Also
 * checks the ids, and stages the gradient of the weights. */
bevel_status bv_list_contributions(bevel_context *context, bv_plan *plan,
                                   const bevel_tensor *grad_out, const bool *frozen,
                                   const int64_t *first_row, const bevel_tensor *grad_weights,
                                   bv_contribution **items, int64_t *count);

#endif
