#include "analyzers/rules/shared/memory_kills.hpp"

#include <algorithm>

namespace gputrace {
namespace {

// The kernel counts a kill when it sends the signal, and a large process then takes a while to end.
constexpr int64_t kDying = 30 * kSecond;

struct Death {
  int pid;
  uint64_t cgroup;
  int64_t alive_ns;                // The last time that it is known to have been alive.
  std::optional<int64_t> seen_ns;  // When its parent saw it end.
};

// The samples that hold one OOM-kill counter: that of the cgroup, or that of the host if `cgroup` is zero.
std::vector<const HostSample*> readings(const HostEvidence& host, uint64_t cgroup) {
  std::vector<const HostSample*> found;
  for (const HostSample& sample : host.samples) {
    if (cgroup != 0 ? sample.cgroup == cgroup : sample.host_kills != kNotKnown) found.push_back(&sample);
  }
  return found;
}

bool covers(const std::vector<const HostSample*>& samples, const Death& death) {
  return samples.size() > 1 && death.seen_ns && samples.back()->time_ns >= *death.seen_ns - kSecond / 100;
}

std::optional<MemoryKill> rise_at(const std::vector<const HostSample*>& samples, const Death& death,
                                  bool is_of_cgroup) {
  const auto counter = is_of_cgroup ? &HostSample::cgroup_kills : &HostSample::host_kills;
  for (size_t i = samples.size(); i-- > 1;) {
    const HostSample &before = *samples[i - 1], &after = *samples[i];
    const bool is_too_early = after.time_ns < std::max(death.alive_ns, death.seen_ns.value_or(0) - kDying);
    const bool is_too_late = before.time_ns > death.seen_ns.value_or(INT64_MAX);
    // A kill that is already matched with another child's death cannot explain this one too.
    const bool is_anothers = after.child_pid != 0 && after.child_pid != death.pid &&
                             after.*counter - before.*counter == 1 &&
                             after.time_ns < death.seen_ns.value_or(0) - kSecond;
    if (after.*counter <= before.*counter || before.*counter < 0 || is_too_early || is_too_late || is_anothers)
      continue;
    const bool is_close = death.seen_ns && *death.seen_ns - before.time_ns < kDying;
    return MemoryKill{after, after.*counter - before.*counter, is_of_cgroup, is_of_cgroup && is_close};
  }
  return std::nullopt;
}

std::optional<MemoryKill> memory_kill(const HostEvidence& host, const Death& death) {
  const auto own = death.cgroup != 0 ? readings(host, death.cgroup) : std::vector<const HostSample*>();
  std::optional<MemoryKill> kill = rise_at(own, death, true);
  if (!kill && !covers(own, death)) kill = rise_at(readings(host, 0), death, false);
  const bool is_logged = std::ranges::any_of(host.events, [&](const KernelEvent& event) {
    return event.kind == KernelEvent::Kind::kMemoryKill && event.pid == death.pid &&
           event.time_ns > death.alive_ns - kDying;
  });
  if (kill) kill->is_certain |= is_logged;
  return kill;
}

Death death_of(const Process& process) {
  return {process.pid, process.host_evidence.sample_at(0).cgroup, process.last_seen_ns, process.ended_ns};
}

}  // namespace

std::optional<MemoryKill> memory_kill_of(const Job& job, const Process& process) {
  return memory_kill(job.host_of(process), death_of(process));
}

std::optional<MemoryKill> memory_kill_of_child(const Job& job, const Process& parent, const HostSample& death) {
  return memory_kill(job.host_of(parent), {death.child_pid, death.cgroup, parent.started_ns, death.time_ns});
}

bool was_spared_by_memory_killer(const Job& job, const Process& process) {
  const Death death = death_of(process);
  return death.cgroup != 0 && covers(readings(job.host_of(process), death.cgroup), death) &&
         !memory_kill_of(job, process);
}

}  // namespace gputrace
