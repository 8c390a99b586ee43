#include "tools/check/owners.hpp"

#include <fstream>

#include "tools/check/frameworks.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

bool may_be_binary(std::string_view path) {
  return contains(base_name(path), ".so") || !contains(base_name(path), ".");
}

// "libtorch-2.10.0-cuda129_mkl_h1_300.json": the name may hold dashes, the version and the build cannot.
Package conda_package_named(std::string_view file_name) {
  const std::string_view release = slice(file_name, 0, file_name.rfind('-'));
  const size_t dash = release.rfind('-');
  return {std::string(slice(release, 0, dash)), std::string(slice(release, dash + 1))};
}

}  // namespace

Package package_named(std::string_view file_name) {
  if (file_name.ends_with(".dist-info") || file_name.ends_with(".whl"))
    file_name = slice(file_name, 0, file_name.rfind('.'));
  Package package{std::string(take_until(file_name, '-')), std::string(take_until(file_name, '-'))};
  std::replace(package.name.begin(), package.name.end(), '_', '-');
  return package;
}

const Owners::Index& Owners::index_of(const fs::path& folder) {
  const auto [known, is_new] = indexes_.try_emplace(folder);
  Index& index = known->second;
  if (!is_new) return index;
  // Both kinds of list are large, so only what can be a binary is kept. A line of RECORD starts with the path, and
  // conda's JSON has each path between quotes.
  const auto add = [&](const fs::path& list, char separator, const Package& package) {
    std::ifstream input(list);
    for (std::string item; std::getline(input, item, separator);) {
      const std::string_view path = slice(item, 0, item.find(','));
      if (may_be_binary(path) && (separator == '\n' || contains(path, "/")))
        index.try_emplace(std::string(path), package);
    }
  };
  for (const std::string& name : disk().names_in(folder)) {
    if (name.ends_with(".dist-info")) add(folder / name / "RECORD", '\n', package_named(name));
  }
  for (const std::string& name : disk().names_in(folder / "conda-meta")) {
    if (name.ends_with(".json")) add(folder / "conda-meta" / name, '"', conda_package_named(name));
  }
  return index;
}

std::optional<Package> Owners::owner_of(const fs::path& file) {
  const fs::path whole = fs::absolute(file).lexically_normal();
  for (fs::path folder = whole.parent_path(); folder.has_relative_path(); folder = folder.parent_path()) {
    const Index& index = index_of(folder);
    if (const auto owner = index.find(whole.lexically_relative(folder)); owner != index.end()) return owner->second;
  }
  return std::nullopt;
}

}  // namespace gputrace
