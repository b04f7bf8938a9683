bevel_sources(aggregate.c attention.c backward.c conv.c conv_backward.c conv_forward.c
  conv_weights.c dcn.c depthwise.c field.c gpu_conv.c gpu_sampler.c gpu_tables.c sampler.c)
bevel_gpu_sources(deform_backward.cl deform_locate.cl deform_product.cl deform_relay.cl
  deform_sums.cl)

foreach(element f32 f64)
  bevel_kernels(deform_kernels_${element} TYPE deform_kernels ELEMENT ${element}
    deform/reference.c scalar
    deform/kernels.c ${BEVEL_VECTOR_TIERS})
endforeach()
