// GPUTRACE_KEEP: removes the traces of old runs.
#pragma once

#include "tracer/writer/trace_folder.hpp"

namespace gputrace {

// Spares the newest `keep` healthy runs, as many failed ones and as many probes; also live runs, files that somebody
// renamed, and the first failure of a crash loop.
void remove_old_runs(const TraceFolder& names, int folder, const wire::Identity& own, unsigned keep);

}  // namespace gputrace
