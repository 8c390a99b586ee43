#include "tools/pack/slurm_stops.hpp"

#include <algorithm>
#include <csignal>
#include <ctime>
#include <fstream>

#include "analyzers/sources/trace_view.hpp"
#include "tools/attach/additions.hpp"

namespace gputrace {
namespace {

// "2026-01-05T14:02:11", by this host's clock and zone. Zero if it is no such time.
int64_t local_time_ns(const std::string& text) {
  tm parts{.tm_isdst = -1};
  return strptime(text.c_str(), "%Y-%m-%dT%H:%M:%S", &parts) != nullptr
             ? std::max<int64_t>(mktime(&parts), 0) % (1LL << 32) * kSecond
             : 0;
}

// "JOB" or "JOB.STEP"
std::string step_of_process(const Process& process) {
  const auto step = process.variable("SLURM_STEP_ID");
  return std::string(process.variable("SLURM_JOB_ID").value_or("")) + (step ? '.' + std::string(*step) : "");
}

}  // namespace

// The lines are "*** STEP 12.0 ON node1 CANCELLED AT 2026-01-05T14:02:11 DUE TO TIME LIMIT ***", and "*** JOB 12 ...".
SlurmStops::SlurmStops(const std::string& output_file, const std::vector<Source>& sources) {
  constexpr std::streamoff kLastBytes = 256 << 10;
  std::ifstream file(output_file, std::ios::ate);
  if (!file) return;
  file.seekg(std::max<std::streamoff>(file.tellg() - kLastBytes, 0));
  bool has_lost_task = false;
  for (std::string line; std::getline(file, line);) {
    // Such a task died before the stop, and which process it was is not known here.
    has_lost_task |= contains(line, "srun: error: ") && contains(line, ": task") && !contains(line, "Exited with");
    std::string_view rest = slice(line, line.find("*** "));
    const std::string_view time = slice(slice(rest, rest.find(" CANCELLED AT ")), strlen(" CANCELLED AT "));
    if (time.empty() || has_lost_task) continue;
    take_until(rest, ' ');
    take_until(rest, ' ');
    stopped_ns_[std::string(take_until(rest, ' '))] = local_time_ns(std::string(time));
  }
  for (const Source& source : sources) traced_.push_back(source.header.identity);
}

void SlurmStops::add_to(Trace& trace) const {
  if (stopped_ns_.empty() || trace.header.ending != wire::Ending::kNone || trace.liveness != Liveness::kEnded) return;
  const wire::Identity& own = trace.header.identity;
  // A parent has a trace if it saw a child die. It knows better how that happened.
  const bool has_traced_parent = std::ranges::any_of(traced_, [&](const wire::Identity& other) {
    return other.pid == own.parent_pid && pid_space_of(other) == pid_space_of(own);
  });
  const auto stop = stopped_ns_.find(step_of_process(TraceView(trace).process));
  wire::Clock& clock = trace.header.clock;
  // The line has whole seconds. An earlier one is from before a requeue.
  if (has_traced_parent || stop == stopped_ns_.end() || stop->second + kSecond < clock.last_seen_ns ||
      !(clock.ns_per_tick > 0))
    return;

  clock.last_seen_ns = std::max(clock.last_seen_ns, stop->second);
  const uint64_t ticks =
      clock.origin_ticks +
      static_cast<uint64_t>(static_cast<double>(std::max<int64_t>(clock.last_seen_ns - clock.origin_ns, 0)) /
                            clock.ns_per_tick);
  Additions additions(trace);
  for (const wire::ChildAction action : {wire::ChildAction::kPassedOn, wire::ChildAction::kSignalSent})
    additions.define(wire::ChildEvent{{}, ticks, own.pid, action, SIGTERM});
  trace.add_definitions(additions.bytes);
}

}  // namespace gputrace
