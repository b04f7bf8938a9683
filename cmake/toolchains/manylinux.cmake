# For glibc 2.28 on the processor BEVEL_PROCESSOR. The kernels are tuned with GCC, so Debian's
# compiles. zig, whose path is ZIG, supplies that glibc's headers and links to its symbols.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR $ENV{BEVEL_PROCESSOR})
set(CMAKE_C_COMPILER ${CMAKE_SYSTEM_PROCESSOR}-linux-gnu-gcc)

execute_process(COMMAND ${CMAKE_C_COMPILER} -print-file-name=include
  OUTPUT_VARIABLE gcc_headers OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET gcc_headers PARENT_PATH gcc_folder)
get_filename_component(zig_folder $ENV{ZIG} DIRECTORY)
string(REPLACE x86_64 x86 family ${CMAKE_SYSTEM_PROCESSOR})
set(CMAKE_C_FLAGS_INIT "-D__GLIBC_MINOR__=28 -nostdinc -isystem ${gcc_headers}")
foreach(part ${family}-linux-gnu generic-glibc ${family}-linux-any any-linux-any)
  string(APPEND CMAKE_C_FLAGS_INIT " -isystem ${zig_folder}/lib/libc/include/${part}")
endforeach()

# GCC's own helpers come first: on Arm they use the atomics of ARMv8.1 where there are any.
set(link "$ENV{ZIG} cc -target ${CMAKE_SYSTEM_PROCESSOR}-linux-gnu.2.28 -O2")
set(files "<LINK_FLAGS> -o <TARGET> <OBJECTS> <LINK_LIBRARIES> ${gcc_folder}/libgcc.a")
set(CMAKE_C_LINK_EXECUTABLE "${link} ${files}")
set(CMAKE_C_CREATE_SHARED_LIBRARY "${link} -shared <SONAME_FLAG><TARGET_SONAME> ${files}")
set(CMAKE_C_CREATE_SHARED_MODULE "${link} -shared ${files}")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
