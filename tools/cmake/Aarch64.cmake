# A toolchain file for building for AArch64 on another processor, with Debian's cross compiler and arm64 libraries.
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
# GCC would note at each use that the way to pass some structures changed in its version 10.
set(CMAKE_CXX_FLAGS_INIT -Wno-psabi)
