# Kernels call their own tier's activations directly.
bevel_kernels(activate_vectors dense/kernels/activate.c scalar ${BEVEL_VECTOR_TIERS})
