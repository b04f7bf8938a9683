#include "onnx/messages.h"

static const bv_proto_schema graph;

static const bv_proto_field entry_fields[] = {
    {1, BV_PROTO_TEXT, offsetof(bv_onnx_entry, key)},
    {2, BV_PROTO_TEXT, offsetof(bv_onnx_entry, value)},
    {0},
};
static const bv_proto_schema entry = {sizeof(bv_onnx_entry), entry_fields};

static const bv_proto_field tensor_fields[] = {
    {8, BV_PROTO_TEXT, offsetof(bv_onnx_tensor, name)},
    {1, BV_PROTO_INTS, offsetof(bv_onnx_tensor, dims)},
    {2, BV_PROTO_INT, offsetof(bv_onnx_tensor, data_type)},
    {4, BV_PROTO_SPANS, offsetof(bv_onnx_tensor, raw_data)},
    {5, BV_PROTO_SPANS, offsetof(bv_onnx_tensor, varints)},
    {7, BV_PROTO_SPANS, offsetof(bv_onnx_tensor, varints)},
    {9, BV_PROTO_SPANS, offsetof(bv_onnx_tensor, raw_data)},
    {10, BV_PROTO_SPANS, offsetof(bv_onnx_tensor, raw_data)},
    {11, BV_PROTO_SPANS, offsetof(bv_onnx_tensor, varints)},
    {13, BV_PROTO_MESSAGES, offsetof(bv_onnx_tensor, external_data), &entry},
    {14, BV_PROTO_INT, offsetof(bv_onnx_tensor, data_location)},
    {0},
};
static const bv_proto_schema tensor = {sizeof(bv_onnx_tensor), tensor_fields, "tensor"};

static const bv_proto_field sparse_tensor_fields[] = {
    {1, BV_PROTO_MESSAGE, offsetof(bv_onnx_sparse_tensor, values), &tensor},
    {2, BV_PROTO_MESSAGE, offsetof(bv_onnx_sparse_tensor, indices), &tensor},
    {3, BV_PROTO_INTS, offsetof(bv_onnx_sparse_tensor, dims)},
    {0},
};
static const bv_proto_schema sparse_tensor = {sizeof(bv_onnx_sparse_tensor), sparse_tensor_fields};

static const bv_proto_field attribute_fields[] = {
    {1, BV_PROTO_TEXT, offsetof(bv_onnx_attribute, name)},
    {2, BV_PROTO_FLOAT, offsetof(bv_onnx_attribute, f)},
    {3, BV_PROTO_INT, offsetof(bv_onnx_attribute, i)},
    {4, BV_PROTO_TEXT, offsetof(bv_onnx_attribute, s)},
    {5, BV_PROTO_MESSAGE, offsetof(bv_onnx_attribute, t), &tensor},
    {6, BV_PROTO_MESSAGE, offsetof(bv_onnx_attribute, g), &graph},
    {7, BV_PROTO_FLOATS, offsetof(bv_onnx_attribute, floats)},
    {8, BV_PROTO_INTS, offsetof(bv_onnx_attribute, ints)},
    {9, BV_PROTO_TEXTS, offsetof(bv_onnx_attribute, strings)},
    {20, BV_PROTO_INT, offsetof(bv_onnx_attribute, type)},
    {21, BV_PROTO_TEXT, offsetof(bv_onnx_attribute, ref_attr_name)},
    {22, BV_PROTO_MESSAGE, offsetof(bv_onnx_attribute, sparse_tensor), &sparse_tensor},
    {0},
};
static const bv_proto_schema attribute = {sizeof(bv_onnx_attribute), attribute_fields};

static const bv_proto_field node_fields[] = {
    {3, BV_PROTO_TEXT, offsetof(bv_onnx_node, name)},
    {1, BV_PROTO_TEXTS, offsetof(bv_onnx_node, input)},
    {2, BV_PROTO_TEXTS, offsetof(bv_onnx_node, output)},
    {4, BV_PROTO_TEXT, offsetof(bv_onnx_node, op_type)},
    {5, BV_PROTO_MESSAGES, offsetof(bv_onnx_node, attribute), &attribute},
    {7, BV_PROTO_TEXT, offsetof(bv_onnx_node, domain)},
    {8, BV_PROTO_TEXT, offsetof(bv_onnx_node, overload)},
    {0},
};
static const bv_proto_schema node = {sizeof(bv_onnx_node), node_fields, "node"};

static const bv_proto_field dimension_fields[] = {
    {1, BV_PROTO_INT, offsetof(bv_onnx_dimension, dim_value)},
    {2, BV_PROTO_TEXT, offsetof(bv_onnx_dimension, dim_param)},
    {0},
};
static const bv_proto_schema dimension = {sizeof(bv_onnx_dimension), dimension_fields};

static const bv_proto_field shape_fields[] = {
    {1, BV_PROTO_MESSAGES, offsetof(bv_onnx_shape, dim), &dimension},
    {0},
};
static const bv_proto_schema shape = {sizeof(bv_onnx_shape), shape_fields};

static const bv_proto_field tensor_type_fields[] = {
    {1, BV_PROTO_INT, offsetof(bv_onnx_tensor_type, elem_type)},
    {2, BV_PROTO_MESSAGE, offsetof(bv_onnx_tensor_type, shape), &shape},
    {0},
};
static const bv_proto_schema tensor_type = {sizeof(bv_onnx_tensor_type), tensor_type_fields};

static const bv_proto_field type_fields[] = {
    {1, BV_PROTO_MESSAGE, offsetof(bv_onnx_type, tensor_type), &tensor_type},
    {4, BV_PROTO_SPANS, offsetof(bv_onnx_type, other_types)},
    {5, BV_PROTO_SPANS, offsetof(bv_onnx_type, other_types)},
    {7, BV_PROTO_SPANS, offsetof(bv_onnx_type, other_types)},
    {8, BV_PROTO_SPANS, offsetof(bv_onnx_type, other_types)},
    {9, BV_PROTO_SPANS, offsetof(bv_onnx_type, other_types)},
    {0},
};
static const bv_proto_schema type = {sizeof(bv_onnx_type), type_fields};

static const bv_proto_field value_info_fields[] = {
    {1, BV_PROTO_TEXT, offsetof(bv_onnx_value_info, name)},
    {2, BV_PROTO_MESSAGE, offsetof(bv_onnx_value_info, type), &type},
    {0},
};
static const bv_proto_schema value_info = {sizeof(bv_onnx_value_info), value_info_fields, "value"};

static const bv_proto_field graph_fields[] = {
    {1, BV_PROTO_MESSAGES, offsetof(bv_onnx_graph, node), &node},
    {5, BV_PROTO_MESSAGES, offsetof(bv_onnx_graph, initializer), &tensor},
    {11, BV_PROTO_MESSAGES, offsetof(bv_onnx_graph, input), &value_info},
    {12, BV_PROTO_MESSAGES, offsetof(bv_onnx_graph, output), &value_info},
    {15, BV_PROTO_MESSAGES, offsetof(bv_onnx_graph, sparse_initializer), &sparse_tensor},
    {0},
};
static const bv_proto_schema graph = {sizeof(bv_onnx_graph), graph_fields};

static const bv_proto_field opset_fields[] = {
    {1, BV_PROTO_TEXT, offsetof(bv_onnx_opset, domain)},
    {2, BV_PROTO_INT, offsetof(bv_onnx_opset, version)},
    {0},
};
static const bv_proto_schema opset = {sizeof(bv_onnx_opset), opset_fields};

static const bv_proto_field function_fields[] = {
    {1, BV_PROTO_TEXT, offsetof(bv_onnx_function, name)},
    {4, BV_PROTO_TEXTS, offsetof(bv_onnx_function, input)},
    {5, BV_PROTO_TEXTS, offsetof(bv_onnx_function, output)},
    {7, BV_PROTO_MESSAGES, offsetof(bv_onnx_function, node), &node},
    {9, BV_PROTO_MESSAGES, offsetof(bv_onnx_function, opset_import), &opset},
    {10, BV_PROTO_TEXT, offsetof(bv_onnx_function, domain)},
    {11, BV_PROTO_MESSAGES, offsetof(bv_onnx_function, attribute_proto), &attribute},
    {13, BV_PROTO_TEXT, offsetof(bv_onnx_function, overload)},
    {0},
};
static const bv_proto_schema function = {sizeof(bv_onnx_function), function_fields};

static const bv_proto_field model_fields[] = {
    {7, BV_PROTO_MESSAGE, offsetof(bv_onnx_model, graph), &graph},
    {8, BV_PROTO_MESSAGES, offsetof(bv_onnx_model, opset_import), &opset},
    {25, BV_PROTO_MESSAGES, offsetof(bv_onnx_model, functions), &function},
    {0},
};
const bv_proto_schema bv_onnx_model_schema = {sizeof(bv_onnx_model), model_fields};
