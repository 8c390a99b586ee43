// The names of C++ functions and kernels.
#pragma once

#include <string>

namespace gputrace {

// The name itself if it is not mangled.
std::string demangle(std::string_view name);
// Without return type, scopes, template arguments and parameters.
std::string bare_function_name(std::string_view demangled);

}  // namespace gputrace
