// gputrace export: a timeline in the Trace Event Format, which Perfetto opens.
#pragma once

#include "tools/report/selection.hpp"

namespace gputrace {

struct ExportOptions {
  Choice choice;
  std::string output = "timeline.json";  // "-" is stdout.
  std::vector<int> ranks;
  double last_seconds = 0;  // Zero exports everything.
};
int export_command(const ExportOptions& options);

}  // namespace gputrace
