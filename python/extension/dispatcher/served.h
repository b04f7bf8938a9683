/* The operators of FBGEMM and of torch, as Bevel serves them. */
#ifndef BEVEL_SERVED_H
#define BEVEL_SERVED_H

#include "guard.h"

/* The guard of the kernel NAME is guard_NAME. */
#define FBGEMM_OPERATOR_AS(name, kernel, arguments, results)                                       \
    SERVED_OPERATOR(name, "fbgemm", #name, kernel, guard_##kernel, arguments, results)
#define FBGEMM_OPERATOR(name, arguments, results) FBGEMM_OPERATOR_AS(name, name, arguments, results)

/* fbgemm_tables.c */
extern served_operator int_nbit_split_embedding_codegen_lookup_function_operator,
    bounds_check_indices_operator;

/* packed_rows.c */
extern served_operator FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf_operator,
    prepack_8_bits_operator, prepack_4_bits_operator, prepack_2_bits_operator,
    unpack_8_bits_operator, unpack_4_bits_operator, unpack_2_bits_operator;

/* fbgemm_training.c */
extern served_operator split_embedding_codegen_forward_cpu_operator,
    split_embedding_nobag_codegen_forward_cpu_operator,
    split_embedding_codegen_grad_indice_weights_cpu_operator,
    split_embedding_backward_codegen_sgd_cpu_operator,
    split_embedding_backward_codegen_adagrad_cpu_operator,
    split_embedding_backward_codegen_rowwise_adagrad_cpu_operator,
    split_embedding_nobag_backward_codegen_sgd_cpu_operator,
    split_embedding_nobag_backward_codegen_adagrad_cpu_operator,
    split_embedding_nobag_backward_codegen_rowwise_adagrad_cpu_operator;

/* fbgemm_sparse.c */
extern served_operator invert_permute_operator, asynchronous_batched_complete_cumsum_operator,
    asynchronous_complete_cumsum_operator, segment_sum_csr_operator, offsets_range_operator,
    permute_1D_sparse_data_operator, permute_2D_sparse_data_operator,
    permute_2D_sparse_data_input1D_operator, block_bucketize_sparse_features_operator,
    block_bucketize_sparse_features_inference_operator;

/* fbgemm_jagged.c */
extern served_operator jagged_to_padded_dense_forward_operator,
    jagged_to_padded_dense_backward_operator, dense_to_jagged_forward_operator,
    jagged_dense_elementwise_mul_forward_operator, jagged_dense_elementwise_mul_backward_operator,
    jagged_dense_dense_elementwise_add_jagged_output_forward_operator, add_dense_operator,
    jagged_softmax_forward_operator, jagged_dense_bmm_forward_operator,
    jagged_jagged_bmm_forward_operator;

/* fbgemm_regroup.c */
extern served_operator permute_pooled_embs_operator, permute_pooled_embs_split_operator,
    permute_pooled_embs_auto_grad_operator, permute_pooled_embs_auto_grad_split_operator,
    permute_multi_embedding_operator, permute_multi_embedding_function_operator;

/* torch_bags.c */
extern served_operator bag_for_backward_operator, bag_forward_only_operator, bag_of_8_bits_operator,
    bag_of_4_bits_operator, bag_of_2_bits_operator;

#endif
