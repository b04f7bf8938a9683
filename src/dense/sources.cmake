bevel_sources(attention.c attention_mask.c conv.c conv_transpose.c depthwise.c
  elementwise.c fourier.c grid_sample.c interaction.c lines.c matmul.c panels.c planar_conv.c pool.c
  recurrent.c resample.c ungroup.c winograd.c)
bevel_loop_sources(conv_weights.c kernels/elementwise_types.c)

bevel_kernels(attention_kernel
  dense/kernels/attention_reference.c scalar
  dense/kernels/attention.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(attention_product_f32 TYPE attention_product ELEMENT f32
  dense/kernels/attention_product.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(attention_product_i32 TYPE attention_product ELEMENT i32
  dense/kernels/attention_product.c ${BEVEL_VECTOR_TIERS} avx_vnni avx512_vnni)
bevel_kernels(float_depthwise_kernel
  dense/kernels/depthwise_reference.c scalar
  dense/kernels/depthwise.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(interaction_kernels
  dense/kernels/interaction_reference.c scalar
  dense/kernels/interaction.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(matmul_kernel
  dense/kernels/matmul_reference.c scalar
  dense/kernels/matmul.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(sparse_matmul_kernel dense/kernels/sparse_matmul.c avx2)

# For these, the scalar tier is the same source on vectors of one lane.
bevel_kernels(activate_vectors dense/kernels/activate.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(attention_rounding_kernels
  dense/kernels/attention_rounding.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(cell_kernels dense/kernels/recurrent.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(col2im_kernel dense/kernels/col2im.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(elementwise_kernel dense/kernels/elementwise.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(float_winograd_kernels dense/kernels/winograd.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(lines_kernel dense/kernels/lines.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(planar_conv_kernel dense/kernels/planar_conv.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(pixel_kernels dense/kernels/pixels.c scalar ${BEVEL_VECTOR_TIERS})
