// The vendor's declarations, and the types of those calls that the headers we build with do not declare.
#pragma once

// Declares every version of each driver call under its exported name, without the renaming macros.
#define __CUDA_API_VERSION_INTERNAL
#include <cuda.h>
#include <cudaTypedefs.h>
#undef __CUDA_API_VERSION_INTERNAL
#include <cuda_runtime_api.h>
// nccl.h would bring in C++ overloads of the runtime's calls, whose types could then not be taken, and much else.
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__
#include <nccl.h>

#include "shim/base/signatures.hpp"
