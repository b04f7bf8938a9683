/* The state of reading one ONNX file into a network. */
#pragma once

#include "network/kind.h"
#include "onnx/messages.h"

enum {
    BV_ONNX_LATEST_OPSET = 29,
    BV_ONNX_MOST_DEPTH = 2 * BV_MOST_NESTING, /* of subgraphs and functions together */
};

/* A part of a constant that is yet to be read. */
typedef struct bv_onnx_read {
    int descriptor;
    bv_type type; /* in the file. Halves are widened */
    int64_t offset, bytes;
    char *to;
} bv_onnx_read;

typedef struct bv_onnx_reader {
    bevel_context *context;
    bevel_network *network;
    const char *path;
    const bv_onnx_model *model;
    bv_names functions;      /* as bv_onnx_find_function keys them */
    bool computes_in_halves; /* it has such inputs or weights */
    int depth;               /* of the recursion through subgraphs and functions */
    int64_t inlined_bytes;
    BV_PROTO_LIST(bv_onnx_read) reads;
    int64_t reads_done;
    struct {
        const char *location;
        int descriptor;
        int64_t bytes;
    } external; /* the one data file that is open */
    bv_proto_file file;
} bv_onnx_reader;

static inline bool bv_onnx_is_standard(const char *domain) {
    return !*domain || strcmp(domain, "ai.onnx") == 0;
}

/* For messages. */
static inline const char *bv_onnx_name_of(const bv_onnx_node *node) {
    return *node->name || node->output.count == 0 ? node->name : node->output.items[0];
}

/* ---- graphs.c ---- */

bevel_status bv_onnx_build(bv_onnx_reader *r);

/* ---- support.c ---- */

/* The version of the standard operators, or `otherwise` if they are not imported. */
int64_t bv_onnx_opset_of(const bv_onnx_opsets *imports, int64_t otherwise);

/* Indexes the local functions, and refuses those that recur or grow without bound. Lists all
 * unsupported operators at once. */
bevel_status bv_onnx_check_support(bv_onnx_reader *r);

/* NULL unless the node calls a local function. */
const bv_onnx_function *bv_onnx_find_function(const bv_onnx_reader *r, const bv_onnx_node *node);

/* ---- tensors.c ---- */

/* From a TensorProto.DataType, and back. */
bevel_status bv_onnx_type_of(bevel_context *context, int64_t data_type, bv_type *type);
int64_t bv_onnx_data_type(bv_type type);

/* Halves become float32. Of a constant with over BV_ONNX_SMALL_BYTES in the file, the data is there
 * only after bv_onnx_finish_reads. */
enum { BV_ONNX_SMALL_BYTES = 1024 };
bevel_status bv_onnx_constant(bv_onnx_reader *r, const bv_onnx_tensor *tensor, const char *name,
                              bv_edge **edge);
bevel_status bv_onnx_sparse_constant(bv_onnx_reader *r, const bv_onnx_sparse_tensor *tensor,
                                     const char *name, bv_edge **edge);
bevel_status bv_onnx_finish_reads(bv_onnx_reader *r);

/* ---- external.c ---- */

/* Opens the tensor's file as r->external, and finds its `bytes` there. */
bevel_status bv_onnx_locate(bv_onnx_reader *r, const bv_onnx_tensor *tensor, int64_t bytes,
                            int64_t *offset);
