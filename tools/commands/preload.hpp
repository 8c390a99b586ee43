// How a process gets the shim.
#pragma once

#include <map>
#include <string>

namespace gputrace {

std::string shim_path();

// The variables to set, which keep the entries that this process has. Throws InputError.
std::map<std::string, std::string> preload_variables();

// ASAN_OPTIONS for the job, with the user's own last, so that they win.
std::string address_sanitizer_options();

// GPUTRACE_CUPTI for the job. A request keeps a library's path, if that is what the variable holds.
std::string cupti_setting(bool requested);

void print_preload_path();

}  // namespace gputrace
