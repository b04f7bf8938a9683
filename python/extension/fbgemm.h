/* FBGEMM's operators, as Bevel serves them. */
#ifndef BEVEL_FBGEMM_H
#define BEVEL_FBGEMM_H

#include "request.h"

/* fbgemm_tables.c */
extern served_operator int_nbit_split_embedding_codegen_lookup_function_operator,
    bounds_check_indices_operator, FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf_operator;

/* fbgemm_sparse.c */
extern served_operator asynchronous_complete_cumsum_operator, segment_sum_csr_operator,
    offsets_range_operator, permute_1D_sparse_data_operator, permute_2D_sparse_data_operator,
    permute_2D_sparse_data_input1D_operator, block_bucketize_sparse_features_operator,
    block_bucketize_sparse_features_inference_operator;

/* fbgemm_dense.c */
extern served_operator jagged_to_padded_dense_forward_operator,
    jagged_to_padded_dense_backward_operator, dense_to_jagged_forward_operator,
    permute_pooled_embs_operator, permute_pooled_embs_split_operator,
    permute_pooled_embs_auto_grad_operator, permute_pooled_embs_auto_grad_split_operator,
    permute_multi_embedding_operator, permute_multi_embedding_function_operator;

#endif
