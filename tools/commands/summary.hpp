// `gputrace summary`: many runs at once.
#pragma once

#include <string>
#include <vector>

namespace gputrace {

struct SummaryOptions {
  std::vector<std::string> paths;
  std::string format = "text";
  std::string output;
  std::string fail_on = "error";
  std::vector<std::string> ignore;
  bool with_reports = false;
};

int summary_command(const SummaryOptions& options);

}  // namespace gputrace
