add_library(bevel_internal INTERFACE)
target_include_directories(bevel_internal INTERFACE
  ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_BINARY_DIR}/generated)
target_compile_definitions(bevel_internal INTERFACE
  BV_BUILT_TIERS=${BEVEL_BUILT_TIER_BITS}
  $<$<BOOL:${BEVEL_ADDRESS_SANITIZER}>:BV_ADDRESS_SANITIZER>)

add_library(bevel_scalar OBJECT
  core/call.c core/context.c core/copy.c core/copy_matrix.c core/cpu.c core/os.c core/parallel.c core/pool.c
  core/scratch.c core/view.c
  deform/aggregate.c deform/attention.c deform/backward.c deform/conv.c deform/conv_backward.c
  deform/conv_forward.c deform/conv_weights.c deform/dcn.c deform/depthwise.c deform/field.c deform/sampler.c
  deform/window.c
  gemm/gemm.c gemm/int8_weights.c gemm/pack.c gemm/pairing.c
  jagged/bounds.c jagged/bucketize.c jagged/indices.c jagged/offsets.c jagged/padded.c
  jagged/partition.c jagged/reduce.c jagged/regroup.c jagged/select.c
  quantized/choose.c quantized/linear.c quantized/linear_weights.c quantized/parameters.c
  quantized/quantize.c)
target_link_libraries(bevel_scalar PRIVATE bevel_internal)
target_compile_definitions(bevel_scalar PRIVATE BV_TIER=scalar)
set_property(GLOBAL APPEND PROPERTY BEVEL_OBJECTS $<TARGET_OBJECTS:bevel_scalar>)

bevel_kernels(copy_kernels
  core/copy_reference.c scalar
  core/copy_kernels.c ${BEVEL_VECTOR_TIERS})
bevel_kernels(int8_gemm
  gemm/int8_reference.c scalar
  gemm/int8_madd.c gemm/int8_paired.c avx2 avx512
  gemm/int8_vnni.c avx_vnni avx512_vnni
  gemm/int8_neon.c neon neon_dot
  gemm/int8_i8mm.c neon_i8mm)
bevel_kernels(quantized_kernels
  quantized/reference.c scalar
  quantized/kernels.c ${BEVEL_VECTOR_TIERS})

foreach(element f32 f64)
  bevel_kernels(float_gemm_${element} TYPE float_gemm ELEMENT ${element}
    gemm/float_reference.c scalar
    gemm/float.c ${BEVEL_VECTOR_TIERS})
  bevel_kernels(deform_kernels_${element} TYPE deform_kernels ELEMENT ${element}
    deform/reference.c scalar
    deform/kernels.c ${BEVEL_VECTOR_TIERS})
endforeach()
foreach(element f32 f64 i32 i64)
  bevel_kernels(reduce_kernels_${element} TYPE reduce_kernels ELEMENT ${element}
    jagged/reduce_reference.c scalar
    jagged/reduce_kernels.c ${BEVEL_VECTOR_TIERS})
endforeach()
foreach(element i32 i64)
  bevel_kernels(index_kernels_${element} TYPE index_kernels ELEMENT ${element}
    jagged/index_kernels.c scalar ${BEVEL_VECTOR_TIERS})
endforeach()
bevel_kernels(move_kernels jagged/move_kernels.c scalar ${BEVEL_VECTOR_TIERS})
bevel_kernels(bfloat16_gemm TYPE float_gemm gemm/bfloat16.c avx512_bf16)

get_property(objects GLOBAL PROPERTY BEVEL_OBJECTS)
add_library(bevel SHARED ${objects})
add_library(bevel_static STATIC ${objects})
foreach(library bevel bevel_static)
  add_library(bevel::${library} ALIAS ${library})
  target_include_directories(${library} PUBLIC
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  target_link_libraries(${library} PRIVATE Threads::Threads m)
  set_target_properties(${library} PROPERTIES OUTPUT_NAME bevel LINKER_LANGUAGE C
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR} ARCHIVE_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
set_target_properties(bevel PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
