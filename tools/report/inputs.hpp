// Sorts the paths that `gputrace report` is given into traces, logs and Flight Recorder dumps, and reads the last two.
#pragma once

#include "analyzers/model/finding.hpp"
#include "tools/report/selection.hpp"

namespace gputrace {

// Like select(), but it may have logs and dumps, and then need have no trace. Throws InputError.
Selection select_with_logs(const Choice& choice);

// Adds the processes that they tell of. Returns what they cannot show. Throws InputError.
std::vector<Gap> read_logs_and_dumps(const Selection& selection, std::vector<std::unique_ptr<Process>>& processes);

// Says how to get more next time.
std::optional<Gap> gap_of_untraced(const Job& job, Ending ending);

}  // namespace gputrace
