// gputrace kernel install: a Jupyter kernel that is recorded, and has the %gputrace magic.
#pragma once

#include <string>

namespace gputrace {

struct KernelOptions {
  std::string python;  // Empty means the active environment's.
  std::string name = "gputrace";
  std::string display_name;
  std::string prefix;  // Empty means the user's own Jupyter folder.
};
int kernel_install_command(const KernelOptions& options);

}  // namespace gputrace
