// Which pip or conda package installed a file.
#pragma once

#include <filesystem>
#include <map>

#include "analyzers/check/package.hpp"

namespace gputrace {

// The name and version in "torch-2.10.0.dist-info" or "torch-2.10.0-cp311-cp311-linux_x86_64.whl".
Package package_named(std::string_view file_name);

class Owners {
 public:
  // The returned Package has no binaries listed.
  std::optional<Package> owner_of(const std::filesystem::path& file);

 private:
  using Index = std::map<std::string, Package>;  // By path inside the folder.
  const Index& index_of(const std::filesystem::path& folder);

  std::map<std::filesystem::path, Index> indexes_;
};

}  // namespace gputrace
