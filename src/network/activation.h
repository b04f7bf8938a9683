/* Activations as nodes, and as attributes of the layers that fuse them. */
#pragma once

#include "dense/activation.h"
#include "network/kind.h"

/* Whether the node is an activation of its first input, with constant parameters. It may be NULL.
 */
bool bv_is_activation(const bv_node *node, bv_activation *activation);

/* For a kind's list of attributes. */
#define BV_ACTIVATION_ATTRIBUTES BV_NAMED_ACTIVATION_ATTRIBUTES("activation")
#define BV_NAMED_ACTIVATION_ATTRIBUTES(name) name ":text " name "_parameters:floats"

/* Two entries for BV_ATTRIBUTES. */
#define BV_ACTIVATION(a) BV_NAMED_ACTIVATION("activation", a)
#define BV_NAMED_ACTIVATION(name, a)                                                               \
    BV_TEXT(name, bv_activation_names[(a).kind]), {                                                \
        name "_parameters", BEVEL_ATTRIBUTE_FLOATS, 2, (float[]) { (a).alpha, (a).beta }           \
    }

extern const char *const bv_activation_names[];

/* Without the attributes, it is none. */
bevel_status bv_read_named_activation(bevel_context *context, const bv_node *node, const char *name,
                                      bv_activation *activation);

static inline bevel_status bv_read_activation(bevel_context *context, const bv_node *node,
                                              bv_activation *activation) {
    return bv_read_named_activation(context, node, "activation", activation);
}
