if(NOT MINGW OR (BEVEL_VECTORS AND NOT CMAKE_C_COMPILER_ID STREQUAL "Clang"))
  message(FATAL_ERROR "On Windows, Bevel needs Clang for MinGW, as in llvm-mingw or MSYS2's CLANG64. "
    "MSVC lacks the GNU extensions, and GCC does not align the stack for AVX.")
endif()
enable_language(RC)

# The Universal CRT is Python's and MSVC's, so errno is shared with them. Named first, it also
# supplies fma, which MinGW's own library rounds twice.
add_compile_definitions(_UCRT __MSVCRT_VERSION__=0xE00 _WIN32_WINNT=0x0A00 _FILE_OFFSET_BITS=64)
string(PREPEND CMAKE_C_STANDARD_LIBRARIES "-lucrt ")
# No DLL of the toolchain's is needed. The stack is as large as on Linux.
add_link_options(-static $<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:LINKER:--stack,8388608>)
# Programs find a DLL beside them.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
