// How long things lasted, and which came first, by clocks that may differ.
#pragma once

#include "analyzers/model/job.hpp"

namespace gputrace {

// A shorter wait may be an accident of when the evidence was taken, or the job stopped.
inline constexpr int64_t kLongWait = 5 * kSecond;

// Converts a time on the process's own clock to job time, which can be compared across hosts.
inline int64_t job_time(const Process& process, int64_t time_ns) { return time_ns + process.clock_offset_ns; }

// How long the process is known to have lived since then.
int64_t lived_since(const Job& job, const Process& process, int64_t since_ns);

int64_t length_of(const Job& job, const Process& process, const Wait& wait);

// When the process's own failure happened, at the latest, in job time.
int64_t failed_by(const Process& process);

}  // namespace gputrace
