// Loads the shim into running processes, and has it record for a while.
#pragma once

#include "tools/attach/target.hpp"

namespace gputrace {

// Records until the time is up, or without one until SIGINT or SIGTERM, and waits for the calls to be restored. Workers
// that were started under the shim are left alone. Throws InputError.
void record_by_injection(const std::vector<Target>& workers, const std::string& shim, const std::string& run_id,
                         const std::string& cupti, std::optional<double> seconds);

}  // namespace gputrace
