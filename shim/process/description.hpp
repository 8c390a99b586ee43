// What the process is: its command, its GPU libraries and the variables that bear on diagnosis.
#pragma once

#include <string_view>

#include "shim/resolve/loader.hpp"

namespace gputrace::shim {

void describe_command(std::string_view directory);

// These use the dynamic loader, so call them outside any Note. The version is zero but for a runtime or NCCL.
uint32_t library_version(const LoadedObject& object);
void describe_libraries();

}  // namespace gputrace::shim
