find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
  arguments.c borrow.c call.c contexts.c module.c tensors.c
  deform.c embedding.c gpu.c io.c jagged.c memory.c quantized.c quantized_conv.c quantized_operators.c
  qtensor.c quantized_grids.c quantized_images.c quantized_statistics.c random.c model.c)
target_sources(_native PRIVATE
  torch_abi.c request.c guard.c served.c fbgemm_dense.c fbgemm_sparse.c fbgemm_tables.c torch_bags.c)
# torch's exceptions pass through the kernels that it calls.
target_compile_options(_native PRIVATE -fexceptions)
target_link_libraries(_native PRIVATE bevel_static ${CMAKE_DL_LIBS})
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # The module's copy of the library stays its own, whatever libbevel the process also loads.
  target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
endif()
install(TARGETS _native DESTINATION bevel)
