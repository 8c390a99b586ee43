// gputrace steps, memory and diff.
#pragma once

#include "tools/report/selection.hpp"

namespace gputrace {

struct ProfileOptions {
  Choice choice;
  std::string format = "text";
  std::optional<int> rank;
  std::vector<std::string> user_code;
};
int steps_command(const ProfileOptions& options);
int memory_command(const ProfileOptions& options);

struct DiffOptions {
  std::string good;
  std::string bad;
  std::string format = "text";
  std::vector<std::string> user_code;
};
int diff_command(const DiffOptions& options);

}  // namespace gputrace
