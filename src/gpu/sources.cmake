bevel_sources(buffers.c copy.c devices.c disk_cache.c launch.c planner.c programs.c queue.c
  drivers/cuda.c drivers/cuda_hip.c drivers/hip.c drivers/library.c drivers/opencl.c)
bevel_gpu_sources(copy.cl)
