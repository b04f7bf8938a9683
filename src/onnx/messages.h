/* The parts of onnx.proto that inference needs, under the names that they have there. */
#pragma once

#include "onnx/protobuf.h"

typedef struct bv_onnx_graph bv_onnx_graph;

typedef struct bv_onnx_entry {
    bv_proto_header header;
    const char *key, *value;
} bv_onnx_entry;

/* Values of TensorProto.DataType. */
enum { BV_ONNX_FLOAT = 1, BV_ONNX_INT32 = 6, BV_ONNX_FLOAT16 = 10, BV_ONNX_BFLOAT16 = 16 };

static inline bool bv_onnx_is_half(int64_t data_type) {
    return data_type == BV_ONNX_FLOAT16 || data_type == BV_ONNX_BFLOAT16;
}

typedef struct bv_onnx_tensor {
    bv_proto_header header;
    const char *name;
    int64_t data_type, data_location;
    BV_PROTO_LIST(int64_t) dims;
    bv_proto_spans raw_data; /* or float_data or double_data, which have the same form */
    bv_proto_spans varints;  /* int32_data, int64_data or uint64_data */
    BV_PROTO_LIST(bv_onnx_entry) external_data;
} bv_onnx_tensor;

typedef struct bv_onnx_sparse_tensor {
    bv_proto_header header;
    bv_onnx_tensor *values, *indices;
    BV_PROTO_LIST(int64_t) dims;
} bv_onnx_sparse_tensor;

typedef struct bv_onnx_attribute {
    bv_proto_header header;
    float f;
    const char *name, *ref_attr_name, *s;
    int64_t type, i;
    bv_onnx_tensor *t;
    bv_onnx_sparse_tensor *sparse_tensor;
    bv_onnx_graph *g;
    BV_PROTO_LIST(float) floats;
    BV_PROTO_LIST(int64_t) ints;
    bv_proto_texts strings;
} bv_onnx_attribute;

typedef BV_PROTO_LIST(bv_onnx_attribute) bv_onnx_attributes;

typedef struct bv_onnx_node {
    bv_proto_header header;
    const char *name, *op_type, *domain, *overload;
    bv_proto_texts input, output;
    bv_onnx_attributes attribute;
} bv_onnx_node;

typedef BV_PROTO_LIST(bv_onnx_node) bv_onnx_nodes;

enum { BV_ONNX_HAS_DIM_VALUE = 1 << 1 };

typedef struct bv_onnx_dimension {
    bv_proto_header header;
    int64_t dim_value;
    const char *dim_param;
} bv_onnx_dimension;

typedef struct bv_onnx_shape {
    bv_proto_header header;
    BV_PROTO_LIST(bv_onnx_dimension) dim;
} bv_onnx_shape;

typedef struct bv_onnx_tensor_type {
    bv_proto_header header;
    int64_t elem_type;
    bv_onnx_shape *shape;
} bv_onnx_tensor_type;

typedef struct bv_onnx_type {
    bv_proto_header header;
    bv_onnx_tensor_type *tensor_type;
    bv_proto_spans other_types; /* a sequence, a map and so on */
} bv_onnx_type;

typedef struct bv_onnx_value_info {
    bv_proto_header header;
    const char *name;
    bv_onnx_type *type;
} bv_onnx_value_info;

struct bv_onnx_graph {
    bv_proto_header header;
    bv_onnx_nodes node;
    BV_PROTO_LIST(bv_onnx_tensor) initializer;
    BV_PROTO_LIST(bv_onnx_sparse_tensor) sparse_initializer;
    BV_PROTO_LIST(bv_onnx_value_info) input, output;
};

typedef struct bv_onnx_opset {
    bv_proto_header header;
    const char *domain;
    int64_t version;
} bv_onnx_opset;

typedef BV_PROTO_LIST(bv_onnx_opset) bv_onnx_opsets;

typedef struct bv_onnx_function {
    bv_proto_header header;
    const char *name, *domain, *overload;
    bv_proto_texts input, output;
    bv_onnx_attributes attribute_proto; /* the defaults */
    bv_onnx_nodes node;
    bv_onnx_opsets opset_import;
} bv_onnx_function;

typedef struct bv_onnx_model {
    bv_proto_header header;
    bv_onnx_opsets opset_import;
    bv_onnx_graph *graph;
    BV_PROTO_LIST(bv_onnx_function) functions;
} bv_onnx_model;

extern const bv_proto_schema bv_onnx_model_schema;
