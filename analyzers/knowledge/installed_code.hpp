// Telling the user's own code from everybody else's, by its path.
#pragma once

#include <string_view>

namespace gputrace {

// The standard library, installed packages, system headers and generated code.
bool is_installed(std::string_view path);

// Code that nobody would look in for their bug, even when all of the job's code is installed.
bool is_framework(std::string_view path);

// NVIDIA's libraries, the C and C++ runtimes and PyTorch's own, wherever they lie.
bool is_system_library(std::string_view path);

}  // namespace gputrace
