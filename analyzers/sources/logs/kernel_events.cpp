#include "analyzers/sources/logs/kernel_events.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "analyzers/describe/words.hpp"
#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/knowledge/xids.hpp"
#include "analyzers/sources/logs/logged_processes.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

using Owned = std::vector<std::unique_ptr<Process>>;

constexpr int64_t kMinute = 60 * kSecond;

bool has_exception(const Process& process, std::initializer_list<Meaning> any) {
  return std::ranges::any_of(process.exceptions, [&](const Exception& exception) {
    const Meanings meanings = meanings_of(exception.type, exception.message);
    return std::ranges::any_of(any, [&](Meaning meaning) { return meanings.has(meaning); });
  });
}

bool may_have_met_memory_killer(const Process& process) {
  const bool was_killed = process.signal == SIGKILL || process.exit_code == 128 + SIGKILL;
  return (was_killed && !process.signal_from_parent) || has_exception(process, {Meaning::kChildDied});
}

// When the process first got an error that a failing GPU can cause.
std::optional<int64_t> gpu_error_of(const Process& process) {
  for (const Call& call : process.calls) {
    if (call.failed_for_good()) return call.begin_ns;
  }
  for (const Exception& exception : process.exceptions) {
    const std::optional<PrintedResult>& printed = exception.printed_result;
    if (printed && printed->api != Api::kNccl && cuda_result::may_be_the_machines(printed->result))
      return exception.time_ns;
  }
  return std::nullopt;
}

bool has_gpu(const Process& process, std::string_view address) {
  return std::ranges::any_of(process.devices, [&](const Device& device) {
    const bool is_used = !process.provenance.is_traced || process.used(device.ordinal) ||
                         std::ranges::count(process.members, device.ordinal, &Member::device) != 0;
    return is_used && device.pci_bus_id == address;
  });
}

class Joiner {
 public:
  Joiner(const Logs& logs, int64_t shift_ns, Owned& processes)
      : logs_(logs), shift_ns_(shift_ns), processes_(processes) {
    for (const auto& process : processes) {
      if (process->is_launcher) continue;
      workers_.push_back(process.get());
      is_traced_ |= process->provenance.is_traced;
      last_ns_ = std::max(last_ns_, process->last_seen_ns);
      if (const auto failed_ns = gpu_error_of(*process)) failed_on_gpu_.emplace(process.get(), *failed_ns);
      if (may_have_met_memory_killer(*process)) killed_.push_back(process.get());
      for (const Wait& wait : process->waits) first_wait_ns_ = std::min(first_wait_ns_, wait.since_ns);
      has_lost_contact_ |=
          !process->waits.empty() || has_exception(*process, {Meaning::kBetweenRanks, Meaning::kAboutNccl});
    }
    is_alone_ = std::ranges::none_of(workers_, [](const Process* one) {
      return one->provenance.is_traced || one->provenance.has_dump || one->ended();
    });
    is_dated_ = is_traced_ || shift_ns != 0 || std::ranges::any_of(logs.streams, [](const Stream& stream) {
                  return !stream.voices.empty() && !stream.file->stamps.empty();
                });
  }

  // Attaches the event to a process. Returns whether the event concerns the job.
  bool join(const LoggedKernelEvent& logged) {
    const bool is_kill = logged.event.kind == KernelEvent::Kind::kMemoryKill;
    if (is_alone_) return is_kill ? add_victim(logged) : add_stand_in(logged);
    if (Process* process = owner_by_pid(logged)) return give(logged, *process, true);
    if (!may_be_in_time(logged)) return false;
    if (is_kill) {
      // The pid may not match: a container has other pids than its host, and the victim may be a DataLoader worker.
      const auto is_there = [&](const Process* one) { return is_on_host(logged, *one); };
      return std::ranges::count_if(killed_, is_there) == 1 &&
             give(logged, **std::ranges::find_if(killed_, is_there), false);
    }
    if (Process* process = owner_by_gpu(logged)) return give(logged, *process, false);
    const bool can_hang_a_job = meaning_of(logged.event).kind >= XidKind::kContained;
    return !is_traced_ && can_hang_a_job && (has_lost_contact_ || !failed_on_gpu_.empty()) && add_stand_in(logged);
  }

 private:
  static bool is_on_host(const LoggedKernelEvent& logged, const Process& process) {
    return logged.host.empty() || process.host == kUnnamedHost || process.host == "localhost" ||
           are_one_host(logged.host, process.host);
  }

  // Either log may be in another time zone, or be copied from another host.
  bool may_be_in_time(const LoggedKernelEvent& logged) const {
    constexpr int64_t kHalfHour = 30 * kMinute, kWidestZone = 14 * 60 * kMinute;
    if (logged.event.time_ns == 0 || !is_dated_) return true;
    const int64_t early_ns = last_ns_ - logged.event.time_ns;
    const int64_t hang_ns = std::max<int64_t>(last_ns_ - std::min(first_wait_ns_, last_ns_), 0) + 2 * kMinute;
    if (early_ns > -kMinute && early_ns < std::max(hang_ns, kHalfHour)) return true;
    const int64_t within_ns = ((early_ns + kMinute) % kHalfHour + kHalfHour) % kHalfHour - kMinute;
    return std::abs(early_ns) < kWidestZone && within_ns < std::min(hang_ns, 2 * kMinute);
  }

  Process* owner_by_pid(const LoggedKernelEvent& logged) const {
    if (logged.event.pid <= 0) return nullptr;
    const std::string as_child = fmt::format("(pid {})", logged.event.pid);
    for (Process* process : workers_) {
      const auto names_it = [&](const Exception& exception) { return contains(exception.message, as_child); };
      const bool is_it = process->pid == logged.event.pid || std::ranges::any_of(process->exceptions, names_it);
      if (is_it && is_on_host(logged, *process)) return process;
    }
    return nullptr;
  }

  // The hosts of a cluster have their GPUs at the same PCI addresses, so an address alone may not identify a process.
  Process* owner_by_gpu(const LoggedKernelEvent& logged) const {
    const std::string_view address = field_text(logged.event.pci_bus_id);
    const bool is_of_switch = logged.event.kind == KernelEvent::Kind::kSwitchXid;
    std::vector<Process*> users, failed;
    std::set<std::string_view> hosts;
    for (Process* process : workers_) {
      const bool is_unknown = !process->provenance.is_traced && process->devices.front().pci_bus_id.empty();
      const bool uses_it = is_of_switch ? process->provenance.is_traced : has_gpu(*process, address);
      if (!is_on_host(logged, *process)) continue;
      if (uses_it) users.push_back(process), hosts.insert(process->host);
      if ((uses_it || is_unknown) && failed_on_gpu_.contains(process)) failed.push_back(process);
    }
    if (failed.size() == 1 || (!failed.empty() && hosts.size() == 1)) return failed.front();
    // Without a date, an old event on one of the job's GPUs looks like a new one.
    const bool could_have_hurt = logged.event.time_ns != 0 || has_lost_contact_;
    return hosts.size() == 1 && could_have_hurt ? users.front() : nullptr;
  }

  bool give(const LoggedKernelEvent& logged, Process& process, bool is_by_pid) {
    KernelEvent event = logged.event;
    if (event.kind == KernelEvent::Kind::kMemoryKill) {
      if (!may_have_met_memory_killer(process) && (process.signal || process.exit_code)) return false;
      process.met_memory_killer = true;
      if (!process.ended()) std::tie(process.state, process.signal) = std::pair(State::kKilled, SIGKILL);
    } else {
      // Most logs give whole seconds.
      if (event.time_ns + kSecond > process.started_ns) event.time_ns = std::max(event.time_ns, process.started_ns);
      const bool is_in_life = process.provenance.is_traced && event.time_ns >= process.started_ns &&
                              event.time_ns <= process.last_seen_ns + kMinute;
      if (!is_in_life && process.succeeded()) return false;
      if (!is_in_life) {
        const auto failed = failed_on_gpu_.find(&process);
        event.time_ns =
            failed != failed_on_gpu_.end() ? failed->second : std::max(process.last_progress_ns(), process.started_ns);
        event.is_undated = is_by_pid ? 0 : 1;
      }
      process.host_evidence.events.push_back(event);
      if (!process.provenance.is_traced) name_gpu(logged, process);
    }
    process.provenance.citations.push_back(logged.at.cite(Citation::Topic::kKernel));
    return true;
  }

  void name_gpu(const LoggedKernelEvent& logged, Process& process) const {
    Device& device = process.devices.front();
    if (device.pci_bus_id.empty()) device.pci_bus_id = field_text(logged.event.pci_bus_id);
    if (const auto uuid = logs_.gpu_uuids.find({logged.at.file, device.pci_bus_id}); uuid != logs_.gpu_uuids.end())
      device.uuid = uuid->second;
    if (process.host == kUnnamedHost && !logged.host.empty()) process.host = logged.host;
  }

  Process& add_process(const LoggedKernelEvent& logged) {
    Process& process = *processes_.emplace_back(untraced_process(-1));
    process.pid = logged.event.pid;
    process.program = logged.program;
    if (!logged.host.empty()) process.host = logged.host;
    process.last_seen_ns = logged.at.time_ns() + shift_ns_;
    process.provenance.citations.push_back(logged.at.cite(Citation::Topic::kKernel));
    return process;
  }

  bool add_victim(const LoggedKernelEvent& logged) {
    Process& process = add_process(logged);
    std::tie(process.state, process.signal, process.met_memory_killer) = std::tuple(State::kKilled, SIGKILL, true);
    return true;
  }

  bool add_stand_in(const LoggedKernelEvent& logged) {
    constexpr size_t kMostCitations = 4;
    Process*& process = stand_ins_[{logged.at.file, logged.host + logged.event.pci_bus_id}];
    if (process == nullptr) {
      process = &add_process(logged);
      process->provenance.is_only_its_gpu = true;
      name_gpu(logged, *process);
    } else if (process->provenance.citations.size() < kMostCitations ||
               meaning_of(logged.event).kind >= XidKind::kContained) {
      process->provenance.citations.push_back(logged.at.cite(Citation::Topic::kKernel));
    }
    process->pid = std::max(process->pid, logged.event.pid);
    process->host_evidence.events.push_back(logged.event);
    // If there is also a job, date the event before everything else, as the start of the trouble.
    process->host_evidence.events.back().time_ns = is_alone_ ? process->last_seen_ns : 1;
    return true;
  }

  const Logs& logs_;
  int64_t shift_ns_;
  Owned& processes_;
  std::vector<Process*> workers_, killed_;
  std::map<const Process*, int64_t> failed_on_gpu_;
  std::map<std::pair<const LogFile*, std::string>, Process*> stand_ins_;
  int64_t last_ns_ = 0, first_wait_ns_ = INT64_MAX;
  bool is_traced_ = false, is_dated_ = false, has_lost_contact_ = false;
  bool is_alone_;  // The kernel's log is the only evidence of a failure.
};

}  // namespace

void add_kernel_events(const Logs& logs, int64_t shift_ns, Owned& processes, std::vector<Gap>& gaps) {
  if (logs.kernel_events.empty()) return;
  Joiner joiner(logs, shift_ns, processes);
  std::vector<const Said*> left_out;
  for (const LoggedKernelEvent& logged : logs.kernel_events) {
    const bool is_news =
        logged.event.kind == KernelEvent::Kind::kMemoryKill || meaning_of(logged.event).kind != XidKind::kHarmless;
    if (is_news && !joiner.join(logged)) left_out.push_back(&logged.at);
  }
  if (left_out.empty()) return;
  const Said& last = *left_out.back();
  gaps.push_back(
      {"other-events",
       {},
       fmt::format("the kernel's log has {} that no process, GPU or time ties to this job; the last is {}:{}: {}",
                   counted(left_out.size(), "event"), last.file->path, last.line, first_line(last.text, 160))});
}

void add_memory_kill(const Logs& logs, Owned& processes) {
  bool has_victim = false;
  for (const auto& process : processes) {
    if (!process->met_memory_killer && !may_have_met_memory_killer(*process)) continue;
    process->met_memory_killer = has_victim = true;
    if (logs.memory_kill) process->provenance.citations.push_back(logs.memory_kill->cite(Citation::Topic::kKernel));
  }
  if (has_victim) return;
  Process& process = *processes.emplace_back(untraced_process(-1));
  std::tie(process.state, process.signal, process.met_memory_killer) = std::tuple(State::kKilled, SIGKILL, true);
  if (logs.memory_kill) process.provenance.citations.push_back(logs.memory_kill->cite(Citation::Topic::kKernel));
}

}  // namespace gputrace
