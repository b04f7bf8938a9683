bevel_sources(elementwise.c kernels/elementwise_types.c lines.c)

# Kernels call their own tier's activations directly.
bevel_kernels(activate_vectors dense/kernels/activate.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(elementwise_kernel dense/kernels/elementwise.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(lines_kernel dense/kernels/lines.c scalar ${BEVEL_VECTOR_TIERS})
