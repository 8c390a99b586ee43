// What `gputrace memory` and the HTML report show of a job's GPU memory. The text is made from the JSON.
#pragma once

#include "tools/report/json.hpp"
#include "tools/report/report.hpp"

namespace gputrace {

// The GPUs that `rank` uses, or all. Beyond `most_in_full` of them, the fullest come first, and the rest lack their
// libraries and series. Throws InputError if that rank has allocated nothing.
Json memory_json(const Report& report, std::optional<int> rank, size_t most_in_full);
std::string memory_text(const Json& memory);

}  // namespace gputrace
