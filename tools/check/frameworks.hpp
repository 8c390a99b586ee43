// Tells a framework's CPU-only build by its files.
#pragma once

#include <filesystem>
#include <functional>

#include "analyzers/describe/cpu_builds.hpp"

namespace gputrace {

// The disk, or the inside of a wheel.
struct FileTree {
  std::function<std::vector<std::string>(const std::filesystem::path& folder)> names_in;
  std::function<std::string(const std::filesystem::path& file)> text_of;  // Empty if it cannot be read.
};

const FileTree& disk();

// Whether `file` is one by which a framework is recognised. Looks at its name only.
bool marks_framework(std::string_view file);

// The build that such a file belongs to, if that has no CUDA support.
std::optional<CpuOnlyBuild> cpu_only_build_of(const std::filesystem::path& file, const FileTree& tree);

}  // namespace gputrace
