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

# One library stands for both a driver and its compiler.
function(add_double vendor driver version compiler)
  add_library(${driver} SHARED ${vendor}.c $<TARGET_OBJECTS:machine>)
  set_target_properties(${driver} PROPERTIES SOVERSION ${version} LIBRARY_OUTPUT_DIRECTORY lib)
  target_link_libraries(${driver} PRIVATE ${CMAKE_DL_LIBS})
  target_link_options(${driver} PRIVATE LINKER:-Bsymbolic)
  add_custom_command(TARGET ${driver} POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E create_symlink lib${driver}.so.${version} lib/${compiler})
endfunction()

add_double(cuda cuda 1 libnvrtc.so.13)
add_double(hip amdhip64 7 libhiprtc.so.7)
