#include "analyzers/blame/time.hpp"

#include <algorithm>

namespace gputrace {

int64_t lived_since(const Job& job, const Process& process, int64_t since_ns) {
  const Provenance& provenance = process.provenance;
  if (process.state == State::kRunning && provenance.read_on_own_host) return provenance.read_ns - since_ns;
  int64_t seen_ns = std::max(process.last_seen_ns, process.signalled_ns.value_or(0));
  if (process.sighting) seen_ns = std::max(seen_ns, process.sighting->taken_ns);
  // A parent may reap a child long after its death, so trust that time only if the parent is a launcher or sent the
  // signal.
  if (process.signalled_ns || (process.parent != nullptr && process.parent->is_launcher))
    seen_ns = std::max(seen_ns, process.ended_ns.value_or(0));
  if (process.ended()) return seen_ns - since_ns;
  // Another host's clock may differ from ours, so silence counts only if the whole job has been silent.
  return std::max(seen_ns - since_ns, provenance.read_ns - job.last_seen_ns);
}

int64_t length_of(const Job& job, const Process& process, const Wait& wait) {
  return wait.is_open ? lived_since(job, process, wait.since_ns) : wait.seen_ns - wait.since_ns;
}

int64_t failed_by(const Process& process) {
  const Incident* failure = process.own_failure();
  const bool is_dated = failure != nullptr && !failure->is_only_an_ending();
  return job_time(process, is_dated ? failure->time_ns : process.ended_ns.value_or(process.last_seen_ns));
}

}  // namespace gputrace
