find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

set(sources arguments.c borrow.c call.c contexts.c module.c qtensor.c streams.c tensors.c
  bindings/deform.c bindings/embedding.c bindings/gpu.c bindings/io.c bindings/jagged.c
  bindings/live.c bindings/memory.c bindings/model.c bindings/network.c
  bindings/quantized.c bindings/quantized_conv.c
  bindings/quantized_fake.c bindings/quantized_images.c bindings/quantized_operators.c
  bindings/network_builder.c bindings/network_contents.c bindings/network_int8.c
  bindings/quantized_packed.c bindings/quantized_statistics.c bindings/random.c
  dispatcher/boxed.c dispatcher/fbgemm_jagged.c dispatcher/fbgemm_regroup.c dispatcher/fbgemm_sparse.c
  dispatcher/fbgemm_tables.c dispatcher/fbgemm_training.c dispatcher/guard.c
  dispatcher/packed_rows.c dispatcher/request.c dispatcher/served.c dispatcher/short_lists.c
  dispatcher/shortcut.c dispatcher/torch_abi.c dispatcher/torch_bags.c)

set(generated ${PROJECT_BINARY_DIR}/bindings)
set(stub ${generated}/stubs/bevel/_native.pyi) # where pyproject.toml sends mypy
add_custom_command(OUTPUT ${generated}/glue.c ${generated}/declared.h ${stub}
  COMMAND Python::Interpreter generate.py ${generated} ${sources}
  DEPENDS generate.py ${sources}
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})

Python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI
  ${sources} ${generated}/glue.c ${generated}/declared.h)
target_include_directories(_native PRIVATE . dispatcher ${generated})
# torch's exceptions pass through the kernels that it calls.
target_compile_options(_native PRIVATE -fexceptions)
target_sources(_native PRIVATE host.c)
if(WIN32) # which the pyconfig.h of 3.11 defines only for MSVC
  target_compile_definitions(_native PRIVATE MS_WIN64)
endif()
target_link_libraries(_native PRIVATE bevel Threads::Threads ${CMAKE_DL_LIBS})
install(TARGETS _native DESTINATION bevel)
install(FILES ${stub} DESTINATION bevel)
