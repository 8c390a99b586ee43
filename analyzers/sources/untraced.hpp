// Joins what logs and dumps say with each other, and with the traces if there are any.
#pragma once

#include "analyzers/model/finding.hpp"
#include "analyzers/sources/dumps/recording.hpp"
#include "analyzers/sources/logs/log.hpp"

namespace gputrace {

// Adds the processes that left no trace. Returns what these files cannot show.
std::vector<Gap> add_untraced(const Logs& logs, std::vector<Recording> dumps,
                              std::vector<std::unique_ptr<Process>>& processes);

}  // namespace gputrace
