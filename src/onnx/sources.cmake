bevel_control_sources(-Os external.c graphs.c lowering.c messages.c microsoft.c microsoft_quantized.c open.c
  protobuf.c support.c tensors.c upgrade.c)
