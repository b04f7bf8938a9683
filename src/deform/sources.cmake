bevel_sources(aggregate.c attention.c conv.c conv_backward.c conv_depthwise.c conv_forward.c
  conv_weights.c dcn.c field.c int8_conv.c packed_conv.c sampler.c sampler_backward.c)
bevel_control_sources(-Os gpu/conv.c gpu/sampler.c gpu/tables.c gpu/tensor_cores.c)
bevel_gpu_sources(gpu/deform_backward.cl gpu/deform_locate.cl gpu/deform_product.cl
  gpu/deform_relay.cl gpu/deform_sums.cl gpu/deform_tensor_cores.cl)

foreach(element f32 f64)
  bevel_kernels(sampler_kernels_${element} TYPE sampler_kernels ELEMENT ${element}
    deform/kernels/sampler_reference.c scalar
    deform/kernels/sampler.c ${BEVEL_VECTOR_TIERS})
endforeach()
bevel_kernels(bilinear_rows_kernel deform/kernels/bilinear_rows.c scalar ${BEVEL_VECTOR_TIERS})
