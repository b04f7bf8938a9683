bevel_control_sources(-Os buffers.c cells.c copy.c devices.c disk_cache.c launch.c planner.c programs.c queue.c scratch.c waits.c
  drivers/cuda.c drivers/cuda_hip.c drivers/hip.c drivers/library.c drivers/nvrtc.c drivers/opencl.c)
bevel_gpu_sources(copy.cl table_copy.cl)
