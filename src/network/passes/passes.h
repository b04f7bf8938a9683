/* Rewrites of the graph. Each keeps the meaning of every output, for any shapes. */
#ifndef BEVEL_NETWORK_PASSES_PASSES_H
#define BEVEL_NETWORK_PASSES_PASSES_H

#include "network/kind.h"

/* Runs every pass, on the main graph and its subgraphs. */
bevel_status bv_optimize(bevel_context *context, bevel_network *network);

/* Evaluates the nodes whose inputs are all constants. */
bevel_status bv_fold_constants(bevel_context *context, bevel_network *network, bv_graph *graph);
/* Likewise, but weights that are quantized stay so. */
bevel_status bv_fold_all_but_codes(bevel_context *context, bevel_network *network, bv_graph *graph);
/* For one node, which it then removes. */
bevel_status bv_fold_if_constant(bevel_context *context, bevel_network *network, bv_graph *graph,
                                 bv_node *node);

/* These put the nodes of a quantized file on the int8 kernels, as passes/quantized.h says. */
bevel_status bv_move_codes(bevel_context *context, bevel_network *network, bv_graph *graph);
bevel_status bv_lower_quantized_layers(bevel_context *context, bevel_network *network,
                                       bv_graph *graph);
bevel_status bv_lower_quantized_operators(bevel_context *context, bevel_network *network,
                                          bv_graph *graph);

/* Bypasses nodes that change nothing, and merges equal nodes and equal small constants. */
bevel_status bv_clean_up(bevel_context *context, bevel_network *network, bv_graph *graph);
/* These make single nodes of what exporters spell out. */
bevel_status bv_fuse_norms(bevel_context *context, bevel_network *network, bv_graph *graph);
bevel_status bv_fuse_activations(bevel_context *context, bevel_network *network, bv_graph *graph);
/* Joins the elementwise nodes that no layer has taken, and so comes last. */
bevel_status bv_fuse_chains(bevel_context *context, bevel_network *network, bv_graph *graph);

/* Makes convolutions of images of those of volumes, as network/volumes.h says. */
bevel_status bv_flatten_volumes(bevel_context *context, bevel_network *network, bv_graph *graph);
/* Packs the constant weights of convolutions, and fuses the nodes around them. */
bevel_status bv_fuse_convolutions(bevel_context *context, bevel_network *network, bv_graph *graph);
/* Makes FusedAttention of the nodes that spell attention out. */
bevel_status bv_fuse_attention(bevel_context *context, bevel_network *network, bv_graph *graph);
/* Marks where padded tokens may be dropped. Plans decide whether they are. */
bevel_status bv_mark_padding(bevel_context *context, bevel_network *network, bv_graph *graph);

/* Makes one node of the samples of several levels and their weighted sum. */
bevel_status bv_fuse_deformable_attention(bevel_context *context, bevel_network *network,
                                          bv_graph *graph);

/* Makes Linear nodes of products with constant weights, and of what follows them. */
bevel_status bv_fuse_linear_layers(bevel_context *context, bevel_network *network, bv_graph *graph);
/* Joins Linear nodes that read one input. */
bevel_status bv_merge_linear_layers(bevel_context *context, bevel_network *network,
                                    bv_graph *graph);

bevel_status bv_pack_recurrent_layers(bevel_context *context, bevel_network *network,
                                      bv_graph *graph);

#endif
