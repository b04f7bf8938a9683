# Compiles kernels once per tier, and generates the code that picks among them at run time.
include(CheckCCompilerFlag)

# The order is that of bv_tier in src/core/cpu.h.
set(BEVEL_ALL_TIERS scalar avx2 avx_vnni avx512 avx512_vnni avx512_vbmi avx512_bf16
    neon neon_dot neon_i8mm)
# One tier for each header of the vector layer.
set(BEVEL_VECTOR_TIERS avx2 avx512 neon)

set(processor ${CMAKE_SYSTEM_PROCESSOR})
if(APPLE AND CMAKE_OSX_ARCHITECTURES MATCHES ";")
  message(FATAL_ERROR "Each architecture has kernels of its own: build one at a time, and join them with lipo.")
elseif(APPLE AND CMAKE_OSX_ARCHITECTURES)
  set(processor ${CMAKE_OSX_ARCHITECTURES})
endif()

if(BEVEL_VECTORS AND processor MATCHES "^(x86_64|AMD64|amd64)$")
  set(BEVEL_FLAGS_avx2 -mavx2 -mfma -mf16c)
  set(BEVEL_FLAGS_avx_vnni ${BEVEL_FLAGS_avx2} -mavxvnni)
  set(BEVEL_FLAGS_avx512 ${BEVEL_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(BEVEL_FLAGS_avx512_vnni ${BEVEL_FLAGS_avx512} -mavx512vnni)
  set(BEVEL_FLAGS_avx512_vbmi ${BEVEL_FLAGS_avx512_vnni} -mavx512vbmi)
  set(BEVEL_FLAGS_avx512_bf16 ${BEVEL_FLAGS_avx512_vnni} -mavx512bf16)
elseif(BEVEL_VECTORS AND processor MATCHES "^(aarch64|arm64|ARM64)$" AND NOT BEVEL_FLAGS_neon)
  set(BEVEL_FLAGS_neon -march=armv8-a)
  set(BEVEL_FLAGS_neon_dot -march=armv8.2-a+dotprod)
  set(BEVEL_FLAGS_neon_i8mm -march=armv8.2-a+dotprod+i8mm)
endif()

# These two passes of GCC lengthen the lives of values until a full register tile spills. With aligned
# functions, a kernel's speed does not depend on what is linked before it.
set(BEVEL_KERNEL_FLAGS -falign-functions=64 $<$<C_COMPILER_ID:GNU>:-fno-schedule-insns -fno-tree-pre>)
# A loop that Clang cannot unroll is only slower.
if(CMAKE_C_COMPILER_ID MATCHES Clang AND NOT BEVEL_SANITIZE)
  list(APPEND BEVEL_KERNEL_FLAGS -Wno-error=pass-failed)
endif()

set(BEVEL_BUILT_TIERS scalar)
set(BEVEL_BUILT_TIER_BITS 1)
foreach(tier IN LISTS BEVEL_ALL_TIERS)
  if(BEVEL_FLAGS_${tier} AND NOT tier MATCHES "^(${BEVEL_WITHOUT_TIERS})$")
    list(GET BEVEL_FLAGS_${tier} -1 newest_flag)
    check_c_compiler_flag(${newest_flag} BEVEL_COMPILES_${tier})
    if(BEVEL_COMPILES_${tier})
      list(APPEND BEVEL_BUILT_TIERS ${tier})
      list(FIND BEVEL_ALL_TIERS ${tier} bit)
      math(EXPR BEVEL_BUILT_TIER_BITS "${BEVEL_BUILT_TIER_BITS} | 1 << ${bit}")
    else()
      message(WARNING "This compiler lacks ${newest_flag}: the ${tier} tier is left out.")
    endif()
  endif()
endforeach()

# Sources of the calling file's folder that are built once, for the baseline. These have hot loops of
# their own, which need all of -O3.
function(bevel_loop_sources)
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
  target_sources(bevel_scalar PRIVATE ${ARGN})
endfunction()

# Likewise, at a `level` below -O3: for code that reads and plans, which that would only make larger.
function(bevel_control_sources level)
  bevel_loop_sources(${ARGN})
  list(TRANSFORM ARGN PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
  if(CMAKE_C_FLAGS_RELEASE MATCHES -O3)
    # Clang, unlike GCC, also unrolls at -O2.
    set_source_files_properties(${ARGN} PROPERTIES COMPILE_OPTIONS
      "$<$<CONFIG:Release>:${level};$<$<C_COMPILER_ID:Clang,AppleClang>:-fno-unroll-loops>>")
  endif()
endfunction()

# Likewise for most code, which calls kernels. It keeps the loop passes of -O3, but not its inlining and
# peeling, which add a third to the size.
function(bevel_sources)
  bevel_control_sources("-O2;$<$<C_COMPILER_ID:GNU>:-ftree-vectorize;-funswitch-loops>" ${ARGN})
endfunction()

# bevel_kernels(<table> [TYPE <type>] [ELEMENT <element>] <source>... <tier>... [<source>... <tier>...]...)
#
# Each group of sources defines `const bv_<table> BV_TIERED(bv_<table>)`.
# The generated dispatch/<table>.h has bv_<table>_for(tiers), which returns the best of them, or NULL
# if none runs.
#
# TYPE names the table's struct, if that is not bv_<table>. ELEMENT, one of f32, f64, i32 and i64,
# builds sources that are written on core/element.h. They name their table with BV_TYPED.
function(bevel_kernels table)
  cmake_parse_arguments(arg "" "TYPE;ELEMENT" "" ${ARGN})
  set(type bv_${table})
  if(arg_TYPE)
    set(type bv_${arg_TYPE})
  endif()
  foreach(word IN LISTS arg_UNPARSED_ARGUMENTS)
    if(arg_ELEMENT AND NOT word IN_LIST BEVEL_ALL_TIERS)
      set(wrapper ${PROJECT_BINARY_DIR}/generated/${arg_ELEMENT}/${word})
      file(CONFIGURE OUTPUT ${wrapper} CONTENT
        "#define BV_ELEMENT @arg_ELEMENT@\n#define BV_ELEMENT_IS_@arg_ELEMENT@\n#include \"@word@\" // NOLINT\n" @ONLY)
      set(word ${wrapper})
    endif()
    if(word IN_LIST BEVEL_ALL_TIERS)
      set(source_${word} ${sources})
      set(after_tier ON)
    elseif(after_tier OR NOT sources)
      set(sources ${word})
      set(after_tier OFF)
    else()
      list(APPEND sources ${word})
    endif()
  endforeach()

  set(name bv_${table})
  set(choices "    return NULL;\n")
  if(source_scalar)
    set(choices "    return &${name}_scalar;\n")
  endif()
  foreach(tier IN LISTS BEVEL_BUILT_TIERS)
    if(NOT source_${tier})
      continue()
    endif()
    if(NOT TARGET bevel_${tier})
      add_library(bevel_${tier} OBJECT)
      target_link_libraries(bevel_${tier} PRIVATE bevel_internal)
      target_compile_options(bevel_${tier} PRIVATE ${BEVEL_FLAGS_${tier}} ${BEVEL_KERNEL_FLAGS})
      target_compile_definitions(bevel_${tier} PRIVATE BV_TIER=${tier} BV_HAS_VECTORS)
      set_property(GLOBAL APPEND PROPERTY BEVEL_OBJECTS $<TARGET_OBJECTS:bevel_${tier}>)
    endif()
    target_sources(bevel_${tier} PRIVATE ${source_${tier}})
    string(APPEND declarations "extern const struct ${type}  ${name}_${tier};\n")
    if(NOT tier STREQUAL "scalar")
      string(TOUPPER ${tier} upper)
      string(PREPEND choices "    if (tiers >> BV_TIER_${upper} & 1)\n        return &${name}_${tier};\n")
    endif()
  endforeach()

  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/dispatch/${table}.h CONTENT [[
/* Generated by cmake/Kernels.cmake. */
#pragma once
#include "core/cpu.h"

@declarations@
static inline const struct @type@ *bv_@table@_for(bv_tier_set tiers) {
@choices@}
]] @ONLY)
endfunction()
