#include "analyzers/blame/assembly.hpp"

#include <algorithm>
#include <climits>

#include "analyzers/blame/steps.hpp"
#include "analyzers/knowledge/knowledge.hpp"

namespace gputrace {

namespace {

// Ctrl-Z and schedulers suspend a whole job, which is no one rank's fault.
void ignore_suspension(Job& job) {
  const bool any_goes_on = std::ranges::any_of(job.processes, [](const auto& process) {
    return process->rank && !process->succeeded() && !(process->sighting && process->sighting->is_stopped);
  });
  for (const auto& process : job.processes) {
    if (process->sighting) process->sighting->is_stopped &= any_goes_on;
  }
}

void gather_hosts(Job& job) {
  const auto append = [](auto& to, const auto& from) { to.insert(to.end(), from.begin(), from.end()); };
  for (const auto& process : job.processes) {
    HostEvidence& host = job.hosts[process->host];
    append(host.samples, process->host_evidence.samples);
    append(host.links, process->host_evidence.links);
    append(host.health, process->host_evidence.health);
    append(host.clocks, process->host_evidence.clocks);
    append(host.events, process->host_evidence.events);
  }
  for (auto& [name, host] : job.hosts) {
    std::ranges::stable_sort(host.samples, {}, &HostSample::time_ns);
    std::ranges::stable_sort(host.links, {}, &Link::seen_ns);
    std::ranges::stable_sort(host.health, {}, &GpuHealth::time_ns);
    std::ranges::stable_sort(host.events, {}, &KernelEvent::time_ns);
  }
}

}  // namespace

Job assemble_job(std::vector<std::unique_ptr<Process>> processes) {
  Job job{std::move(processes)};
  std::ranges::stable_sort(job.processes, {},
                           [](const auto& process) { return std::pair(process->started_ns, process->pid); });
  Knowledge knowledge;
  for (const auto& process : job.processes) knowledge.apply(*process);
  link_families(job);
  join_communicators(job);
  assign_ranks(job);
  align_clocks(job);
  std::ranges::stable_sort(job.processes, {}, [](const auto& process) {
    return std::pair(process->rank ? process->world : INT_MAX, process->rank.value_or(0));
  });
  for (const auto& process : job.processes) {
    job.last_seen_ns = std::max(job.last_seen_ns, process->last_seen_ns);
    job.all_ended &= process->ended() || process->is_launcher;
    for (const Device& device : process->devices) {
      if (process->used(device.ordinal)) job.used_gpus.insert(device.uuid);
    }
  }
  ignore_suspension(job);
  gather_hosts(job);
  find_incidents(job);
  for (const auto& process : job.processes) complete_waits(job, *process);
  decide_fates(job);
  return job;
}

}  // namespace gputrace
