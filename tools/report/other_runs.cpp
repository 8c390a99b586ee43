#include "tools/report/other_runs.hpp"

#include "analyzers/describe/words.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {

std::string other_runs_text(const Selection& selection) {
  return fmt::format("the paths also hold {} {}, but this is only run {}; --run chooses one",
                     selection.other_runs.size() == 1 ? "run" : "runs", join(selection.other_runs, ", ", 4),
                     selection.run);
}

void mention_other_runs(const Selection& selection) {
  if (selection.other_runs.empty()) return;
  fputs(fmt::format("gputrace: {}\n", printable(other_runs_text(selection))).c_str(), stderr);
}

}  // namespace gputrace
