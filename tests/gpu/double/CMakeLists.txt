# The drivers' test doubles, and the check of Bevel's declarations against the vendors' headers.
# A project of its own, so that the library's build never sees those headers.
cmake_minimum_required(VERSION 3.22)
project(bevel_doubles LANGUAGES C CXX)

set(CUDA_ROOT "" CACHE PATH "Holds include/cuda.h and include/nvrtc.h")
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_compile_options(-O1 -g -Wall -Wextra -Werror -Wno-unused-parameter)
add_compile_definitions(_GNU_SOURCE=1 __HIP_PLATFORM_AMD__ __HIP_DISABLE_CPP_FUNCTIONS__ CL_TARGET_OPENCL_VERSION=120)
include_directories(SYSTEM ${CUDA_ROOT}/include)

add_library(abi OBJECT abi.cpp)
# With this, cuda.h declares each exported version of a function under its own name.
target_compile_definitions(abi PRIVATE __CUDA_API_VERSION_INTERNAL)
target_include_directories(abi PRIVATE ../../../include ../../../src)

add_library(machine OBJECT machine.c memory.c modules.c streams.c threads.c)
target_compile_definitions(machine PRIVATE PROGRAM_CPP="${PROJECT_SOURCE_DIR}/program.cpp")

set(CMAKE_LIBRARY_OUTPUT_DIRECTORY lib)
add_link_options(LINKER:-Bsymbolic)

function(add_double name version)
  add_library(${name} SHARED ${ARGN})
  set_target_properties(${name} PROPERTIES SOVERSION ${version})
  target_link_libraries(${name} PRIVATE ${CMAKE_DL_LIBS})
endfunction()

add_double(cuda 1 cuda.c $<TARGET_OBJECTS:machine>)
foreach(major 12 13)
  add_library(nvrtc${major} MODULE nvrtc.c)
  set_target_properties(nvrtc${major} PROPERTIES OUTPUT_NAME nvrtc SUFFIX .so.${major})
  target_compile_definitions(nvrtc${major} PRIVATE MAJOR=${major})
  target_link_libraries(nvrtc${major} PRIVATE cuda)
  target_link_options(nvrtc${major} PRIVATE LINKER:-soname,libnvrtc.so.${major})
endforeach()

# One library stands for both HIP's runtime and its compiler.
add_double(amdhip64 7 hip.c $<TARGET_OBJECTS:machine>)
add_custom_command(TARGET amdhip64 POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libamdhip64.so.7 lib/libhiprtc.so.7)

add_library(zero_copy MODULE zero_copy.c)
target_link_libraries(zero_copy PRIVATE ${CMAKE_DL_LIBS} -Wl,--no-as-needed -l:libOpenCL.so.1)
