# Clang with the headers and libraries of Debian's MinGW.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR x86_64)
set(CMAKE_C_COMPILER clang)
set(CMAKE_C_COMPILER_TARGET x86_64-w64-mingw32)
set(CMAKE_RC_COMPILER x86_64-w64-mingw32-windres)
set(CMAKE_CROSSCOMPILING_EMULATOR wine)

# Clang 14 does not find this GCC by itself, and would search Linux's headers.
execute_process(COMMAND x86_64-w64-mingw32-gcc -print-libgcc-file-name
  OUTPUT_VARIABLE libgcc COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET libgcc PARENT_PATH gcc_folder)
set(CMAKE_C_FLAGS_INIT "-nostdlibinc -idirafter /usr/x86_64-w64-mingw32/include")
# Its pthreads, which the command uses, were built for msvcrt.dll and its name for setjmp.
set(old_setjmp -Wl,-Xlink=-alternatename:_setjmp=__intrinsic_setjmp,-u,__intrinsic_setjmp)
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT
    "-fuse-ld=lld -L${gcc_folder} ${old_setjmp} -Wno-unused-command-line-argument")
endforeach()
