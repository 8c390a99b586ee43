// The user's active Python environment.
#pragma once

#include <string>
#include <vector>

namespace gputrace {

// Of the activated virtual or conda environment, or the one that holds gputrace, or else on PATH. Empty if none.
std::string active_python();

// The folders that the environment loads code from, its prefix first. Throws InputError if there is none.
std::vector<std::string> active_folders();

// What the program prints; nothing if it fails.
std::string python_output(const std::string& python, const char* program);

}  // namespace gputrace
