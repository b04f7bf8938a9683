# zig, from PyPI's ziglang, has Clang, a Mach-O linker and libSystem's headers. ZIG is its path.
set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_C_COMPILER $ENV{ZIG} cc -target aarch64-macos.12.0 -fno-sanitize=undefined)
set(CMAKE_C_ARCHIVE_CREATE "$ENV{ZIG} ar qc <TARGET> <OBJECTS>")
set(CMAKE_C_ARCHIVE_FINISH "")
set(CMAKE_INSTALL_NAME_TOOL false) # which only installing needs
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)

# zig takes the name of a processor where Clang takes -march.
set(BEVEL_FLAGS_neon -mcpu=apple_m1)
set(BEVEL_FLAGS_neon_dot -mcpu=apple_m1)
set(BEVEL_FLAGS_neon_i8mm -mcpu=apple_m2)
