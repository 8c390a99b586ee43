// What `gputrace steps` and the HTML report show of a job's time. The text is made from the JSON.
#pragma once

#include "tools/report/json.hpp"
#include "tools/report/report.hpp"

namespace gputrace {

// The typical and the slowest step are those of `rank`, or else of the rank whose host takes longest. Throws InputError
// if that rank has no steps. Other processes' lines are left out unless `all_lines` is set.
Json steps_json(const Report& report, std::optional<int> rank, bool all_lines);
std::string steps_text(const Json& steps);

}  // namespace gputrace
