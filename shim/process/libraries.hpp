// The process's GPU libraries.
#pragma once

#include "shim/loader/loader.hpp"

namespace gputrace::shim {

// These use the dynamic loader, so call them outside any Note. The version is zero except for a CUDA runtime or NCCL.
uint32_t library_version(const LoadedObject& object);
void describe_libraries();

}  // namespace gputrace::shim
