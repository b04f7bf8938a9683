/* Lets bevel/torch/_served.py register the kernels and read their counts. */
#include "served.h"

#include <string.h>

#include "shortcut.h"
#include "torch_abi.h"

static served_operator *const operators[] = {
    &int_nbit_split_embedding_codegen_lookup_function_operator,
    &bounds_check_indices_operator,
    &FloatOrHalfToFusedNBitRowwiseQuantizedSBHalf_operator,
    &split_embedding_codegen_forward_cpu_operator,
    &split_embedding_nobag_codegen_forward_cpu_operator,
    &split_embedding_codegen_grad_indice_weights_cpu_operator,
    &split_embedding_backward_codegen_sgd_cpu_operator,
    &split_embedding_backward_codegen_adagrad_cpu_operator,
    &split_embedding_backward_codegen_rowwise_adagrad_cpu_operator,
    &split_embedding_nobag_backward_codegen_sgd_cpu_operator,
    &split_embedding_nobag_backward_codegen_adagrad_cpu_operator,
    &split_embedding_nobag_backward_codegen_rowwise_adagrad_cpu_operator,
    &invert_permute_operator,
    &asynchronous_batched_complete_cumsum_operator,
    &asynchronous_complete_cumsum_operator,
    &segment_sum_csr_operator,
    &offsets_range_operator,
    &permute_1D_sparse_data_operator,
    &permute_2D_sparse_data_operator,
    &permute_2D_sparse_data_input1D_operator,
    &block_bucketize_sparse_features_operator,
    &block_bucketize_sparse_features_inference_operator,
    &jagged_to_padded_dense_forward_operator,
    &jagged_to_padded_dense_backward_operator,
    &dense_to_jagged_forward_operator,
    &jagged_dense_elementwise_mul_forward_operator,
    &jagged_dense_elementwise_mul_backward_operator,
    &jagged_dense_dense_elementwise_add_jagged_output_forward_operator,
    &add_dense_operator,
    &jagged_softmax_forward_operator,
    &jagged_dense_bmm_forward_operator,
    &jagged_jagged_bmm_forward_operator,
    &permute_pooled_embs_operator,
    &permute_pooled_embs_split_operator,
    &permute_pooled_embs_auto_grad_operator,
    &permute_pooled_embs_auto_grad_split_operator,
    &permute_multi_embedding_operator,
    &permute_multi_embedding_function_operator,
    &bag_for_backward_operator,
    &bag_forward_only_operator,
    &bag_of_8_bits_operator,
    &bag_of_4_bits_operator,
    &bag_of_2_bits_operator,
    &prepack_8_bits_operator,
    &prepack_4_bits_operator,
    &prepack_2_bits_operator,
    &unpack_8_bits_operator,
    &unpack_4_bits_operator,
    &unpack_2_bits_operator,
};
enum { OPERATOR_COUNT = sizeof operators / sizeof operators[0] };

static const char capsule_name[] = "bevel.registration";

/* The name of each, and the kinds of its arguments and results. */
BINDING("list[tuple[str, tuple[str, str]]]")
void py_served_operators(call *c) {
    call_add_value(c, "[]");
    for (int i = 0; i < OPERATOR_COUNT && torch_abi_load(); i++)
        call_append(c, "s(ss)", operators[i]->full_name, operators[i]->arguments,
                    operators[i]->results);
}

static served_operator *find_operator(call *c, const char *name) {
    for (int i = 0; i < OPERATOR_COUNT && torch_abi_load(); i++)
        if (strcmp(operators[i]->full_name, name) == 0)
            return operators[i];
    call_fail(c, PyExc_ValueError, "there is no kernel for %.100s", name);
    return NULL;
}

BINDING("bool")
void py_served_can_be_boxed(call *c, const char *name) {
    const served_operator *op = find_operator(c, name);
    call_add_value(c, "O", op && boxed_is_possible(op) ? Py_True : Py_False);
}

BINDING("Handle")
void py_served_register(call *c, const char *space, const char *name, bool boxed) {
    const served_operator *op = find_operator(c, name);
    void *registration = op ? request_register(op, space, boxed && boxed_is_possible(op)) : NULL;
    if (registration)
        call_add_result(c, PyCapsule_New(registration, capsule_name, NULL));
    else if (op)
        call_fail(c, PyExc_RuntimeError, "%s", torch_api.last_error());
    if (registration && c->failed)
        request_unregister(registration);
}

BINDING("Any")
void py_served_shortcut(call *c, const char *name, PyObject *defaults, PyObject *dispatch,
                        bool counts) {
    served_operator *op = find_operator(c, name);
    if (op)
        call_add_result(c, shortcut_to(op, defaults, dispatch, counts));
}

BINDING("None")
void py_served_unregister(call *c, PyObject *capsule) {
    void *registration = PyCapsule_GetPointer(capsule, capsule_name);
    c->failed = !registration || PyCapsule_SetName(capsule, NULL) != 0; /* so it goes only once */
    if (!c->failed)
        request_unregister(registration);
}

BINDING("None")
void py_served_switch(call *c, bool on) { request_switch(on); }

/* The calls that it has served and that fell back, since the last taking. */
BINDING("tuple[int, int]")
void py_served_take_counts(call *c, const char *name) {
    served_operator *op = find_operator(c, name);
    if (op)
        call_add_value(c, "LL", (long long)atomic_exchange(&op->served, 0),
                       (long long)atomic_exchange(&op->fell_back, 0));
}
