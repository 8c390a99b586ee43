#include "tests/accuracy/model/evidence.hpp"

#include <csignal>

#include "tests/accuracy/model/worker_evidence.hpp"

namespace accuracy {
namespace {

using gputrace::ChildEvent;
using gputrace::Process;
using gputrace::Raised;
using gputrace::State;

constexpr int kFirstLauncherPid = 2000;
constexpr int kFirstRankPid = 10'000;
constexpr int kFirstEarlierPid = 5000;  // Of the ranks of a failed attempt.
constexpr int kPidsEach = 20;           // Leaves room for the threads.
// A process must have been quiet for this long before anything looks at its stacks.
constexpr Time kQuietTime = 4000 * kMillisecond;

int pid_of(int process) { return kFirstRankPid + kPidsEach * process; }

Time end_of(const History& history, int process) {
  const Time ended = history.processes[process].ended;
  return ended != 0 ? ended : history.read;
}

// A saved sighting is the work of `gputrace run`. Any report on the process's own host can take one while it lives.
bool can_be_sighted(const Plan& plan, const History& history, int process) {
  return plan.is_under_run || (history.processes[process].ended == 0 && !plan.losses.is_read_elsewhere);
}

bool waits_on_host_unseen(const Plan& plan, const History& history, int worker) {
  const int process = plan.workers[worker].process;
  const std::vector<Visit>& visits = history.workers[worker].visits;
  if (visits.empty() || visits.back().ended != 0 || can_be_sighted(plan, history, process)) return false;
  const Visit& last = visits.back();
  const bool has_raised = std::ranges::count(history.processes[process].mishaps, last.step, &Mishap::step) > 0;
  const bool is_host_wait = last.is_in_store || last.step->action == Action::kHostBarrier;
  return is_host_wait && !has_raised && end_of(history, process) - last.began >= kQuietTime;
}

class Evidence {
 public:
  Evidence(const Plan& plan, const History& history, Dice& dice)
      : plan_(plan), history_(history), dice_(dice), lines_(lines_of(plan)), clock_offsets_(plan.host_count) {
    if (!plan.losses.skews_clocks) return;
    const int most_ms = dice.one_of<int>({500, 8000, 120'000});
    for (Time& offset : clock_offsets_) offset = dice.between(-most_ms, most_ms) * kMillisecond;
  }

  std::vector<std::unique_ptr<Process>> gather() {
    for (size_t index = 0; index < history_.launchers.size(); ++index) {
      const LauncherHistory& launcher = history_.launchers[index];
      const int pid = kFirstLauncherPid + kPidsEach * static_cast<int>(index);
      if (!plan_.losses.hides_launchers) add_launcher(launcher, pid);
      if (plan_.is_under_run && launcher.stopped != 0 && !plan_.losses.kills_all_at_once) add_run(launcher, pid);
      for (const int process : launcher.processes) {
        if (std::ranges::count(plan_.losses.missing_files, process) == 0) add_rank(process, pid);
      }
    }
    return std::move(processes_);
  }

 private:
  Process& add_process(int host, int pid, int parent_pid, const std::string& program, Time started) {
    Process& process = *processes_.emplace_back(std::make_unique<Process>());
    process.host = "node" + std::to_string(host);
    process.pid_space = host + 1;
    process.pid = pid;
    process.parent_pid = parent_pid;
    process.incarnation = (started - kStartTime) / (10 * kMillisecond) + 100'000;
    process.started_ns = started + clock_offsets_[host];
    process.last_seen_ns = process.started_ns;
    process.program = program;
    process.directory = "/job";
    process.declared.run = "run";
    process.provenance.path = "trace." + std::to_string(pid) + ".bin";
    process.provenance.read_on_own_host = !plan_.losses.is_read_elsewhere;
    process.provenance.read_ns = history_.read + (plan_.losses.is_read_elsewhere ? 0 : clock_offsets_[host]);
    process.provenance.is_original = process.provenance.read_on_own_host;
    process.state = plan_.losses.is_read_elsewhere ? State::kUnknown : State::kRunning;
    return process;
  }

  static void record_exit(Process& process, int code, int64_t time_ns) {
    process.state = State::kExited;
    process.exit_code = code;
    process.last_seen_ns = time_ns;
    process.ended_ns = time_ns;
  }

  // A process cannot record the signal that kills it, but it does record its own call of abort().
  static void record_death(Process& process, int signal, int64_t time_ns) {
    if (process.state == State::kRunning) process.state = State::kKilled;
    if (signal != SIGABRT) return;
    if (process.state == State::kKilled) process.signal = SIGABRT;
    process.last_seen_ns = time_ns;
    process.ended_ns = time_ns;
  }

  std::vector<ChildEvent> child_events_of(const LauncherHistory& launcher) const {
    using enum ChildEvent::Kind;
    std::vector<ChildEvent> events;
    const Time offset = clock_offsets_[launcher.host];
    for (const int process : launcher.processes) {
      const ProcessHistory& child = history_.processes[process];
      if (!plan_.failed_attempt.empty()) {
        events.push_back({kSignalled, kFirstEarlierPid + process, SIGTERM, kStartTime + offset});
        events.push_back({kDiedOfSignal, kFirstEarlierPid + process, SIGTERM, kStartTime + kMillisecond + offset});
      }
      if (child.signalled != 0) events.push_back({kSignalled, pid_of(process), SIGTERM, child.signalled + offset});
      if (child.reaped != 0 && child.signal)
        events.push_back({kDiedOfSignal, pid_of(process), *child.signal, child.reaped + offset});
    }
    std::ranges::stable_sort(events, {}, &ChildEvent::time_ns);
    return events;
  }

  // It has a trace only if it had something to say about a child.
  void add_launcher(const LauncherHistory& launcher, int pid) {
    std::vector<ChildEvent> events = child_events_of(launcher);
    if (events.empty()) return;
    Process& process =
        add_process(launcher.host, pid, pid - 1, "/env/bin/torchrun", kStartTime - 60'000 * kMillisecond);
    process.last_seen_ns = events.back().time_ns;
    process.child_events = std::move(events);
    if (launcher.ended == 0) return;
    const int64_t ended_ns = launcher.ended + clock_offsets_[launcher.host];
    if (launcher.stopped != 0 && plan_.losses.kills_all_at_once) return record_death(process, SIGKILL, ended_ns);
    const bool fails = launcher.stopped != 0 || launcher.saw_failure;
    const bool forgives = launcher.stopped == 0 && !plan_.truth.recovered_from.empty();
    record_exit(process, fails && !forgives ? 1 : 0, ended_ns);
    if (!fails || plan_.launcher_is_tolerant) return;
    gputrace::Exception& exception = process.exceptions.emplace_back();
    exception.thread = pid;
    exception.time_ns = ended_ns - kMillisecond;
    exception.type = launcher.stopped != 0 ? "SignalException" : "ChildFailedError";
    exception.message =
        launcher.stopped != 0 ? "Process " + std::to_string(pid) + " got signal: 15" : "train.py FAILED";
  }

  void add_run(const LauncherHistory& launcher, int launcher_pid) {
    using enum ChildEvent::Kind;
    Process& process =
        add_process(launcher.host, launcher_pid - 1, 1, "/env/bin/gputrace", launcher.stopped - kMillisecond);
    const int64_t stopped_ns = launcher.stopped + clock_offsets_[launcher.host];
    const bool is_timeout = plan_.ender == Ender::kHangTimeout;
    process.incarnation = 1;
    process.child_events = {{is_timeout ? kEndedForHang : kPassedSignalOn, launcher_pid, SIGTERM, stopped_ns},
                            {kSignalled, launcher_pid, SIGTERM, stopped_ns}};
    record_exit(process, is_timeout ? 124 : 1, launcher.ended + kMillisecond + clock_offsets_[launcher.host]);
  }

  void add_rank(int index, int launcher_pid) {
    const ProcessPlan& planned = plan_.processes[index];
    const ProcessHistory& lived = history_.processes[index];
    Process& process = add_process(planned.host, pid_of(index), launcher_pid, kScript, lived.started);
    Recording recording{plan_, lines_, process, clock_offsets_[planned.host], end_of(history_, index)};
    describe_rank(process, planned);
    if (lived.exit_code) record_exit(process, *lived.exit_code, recording.stamp(lived.ended));
    if (lived.signal) record_death(process, *lived.signal, recording.stamp(lived.ended));
    if (plan_.losses.wraps_rings) wrap_rings(recording, planned);
    add_members(recording, planned);
    for (const int worker : planned.workers) record_worker(recording, worker, history_.workers[worker]);
    std::ranges::stable_sort(process.calls, {}, &gputrace::Call::begin_ns);
    for (const Mishap& mishap : lived.mishaps) add_exceptions(recording, mishap);
    if (can_be_sighted(plan_, history_, index) && !process.succeeded()) add_sighting(recording, planned);
  }

  void describe_rank(Process& process, const ProcessPlan& planned) const {
    const int threads = static_cast<int>(planned.workers.size());
    process.declared.rank = planned.rank;
    process.declared.local_rank = plan_.workers[planned.workers[0]].device / threads;
    process.declared.world_size = planned.world_size;
    process.declared.rendezvous = planned.world + 1;
    process.variables = {{"RANK", std::to_string(planned.rank)}, {"WORLD_SIZE", std::to_string(planned.world_size)}};
    process.called_gpu = true;
    process.started = {.time_ns = process.started_ns,
                       .device_count = plan_.gpus_per_host,
                       .driver_version = 13000,
                       .runtime_version = 13000,
                       .lists_all_gpus = true};
    for (int ordinal = 0; ordinal < plan_.gpus_per_host; ++ordinal) {
      process.devices.push_back({.ordinal = ordinal,
                                 .smi_index = ordinal,
                                 .sm = 90,
                                 .total_bytes = 80ULL << 30,
                                 .uuid = "GPU-" + process.host + "-" + std::to_string(ordinal),
                                 .pci_bus_id = "0000:1" + std::to_string(ordinal) + ":00.0",
                                 .name = "H100"});
    }
    process.physical = process.devices;
    for (const int worker : planned.workers) process.used_devices |= 1ULL << plan_.workers[worker].device;
  }

  // A real ring holds thousands of calls, but so does a real step. These hold from a part of a step to a few steps.
  void wrap_rings(Recording& recording, const ProcessPlan& planned) {
    const size_t calls = dice_.between(6, 60);
    const size_t operations = calls * dice_.between(1, 3);
    const auto oldest_of_last = [&](size_t count) {
      Time oldest = INT64_MAX;
      for (const int worker : planned.workers) {
        const std::vector<Visit>& visits = history_.workers[worker].visits;
        oldest = std::min(oldest, visits.size() > count ? visits[visits.size() - count].began : 0);
      }
      return oldest;
    };
    recording.calls_since = oldest_of_last(calls);
    recording.operations_since = oldest_of_last(operations);
    if (recording.calls_since == 0) return;
    gputrace::Provenance& provenance = recording.process.provenance;
    provenance.all_calls_since_ns = recording.stamp(recording.calls_since);
    provenance.shows_all_operations = recording.operations_since == 0;
    provenance.blind_spots.push_back({"overwritten", "the oldest calls were overwritten"});
  }

  static gputrace::MemberState state_of(const Membership& membership) {
    using enum gputrace::MemberState;
    if (membership.was_aborted) return kAborted;
    if (membership.closed != 0) return kDestroyed;
    return membership.created != 0 ? kReady : kCreating;
  }

  void add_members(Recording& recording, const ProcessPlan& planned) const {
    std::vector<std::tuple<Time, int, int>> by_age;
    for (const int worker : planned.workers) {
      for (const auto& [group, membership] : history_.workers[worker].memberships)
        by_age.emplace_back(membership.began, worker, group);
    }
    std::ranges::sort(by_age);
    std::vector<gputrace::Member>& members = recording.process.members;
    for (const auto& [began, worker, index] : by_age) {
      const Membership& membership = history_.workers[worker].memberships.at(index);
      const Group& group = plan_.groups[index];
      gputrace::Member member{.id = static_cast<uint32_t>(members.size() + 1),
                              .identity = static_cast<uint64_t>(index) + 1,
                              .rank = group.rank_of(worker),
                              .size = group.size(),
                              .device = plan_.workers[worker].device,
                              .thread = recording.thread_of(worker),
                              .state = state_of(membership),
                              .site = recording.site_of_call(*membership.step),
                              .began_ns = recording.stamp(began),
                              .created_ns = recording.stamp(membership.created),
                              .closed_ns = recording.stamp(membership.closed),
                              .splits = 0,
                              .meetings = 0};
      if (group.parent >= 0) {
        member.origin = gputrace::Origin::kSplit;
        member.parent = recording.member_id(worker, group.parent);
        member.key = member.rank;
        std::optional<uint32_t>& splits = members[member.parent - 1].splits;
        splits = splits.value_or(0) + 1;
      }
      // The outcome of a split is known only when it returns.
      if (group.parent >= 0 && membership.created == 0) {
        member.rank = -1;
        member.size = -1;
      }
      recording.member_ids[recording.key_of(worker, index)] = member.id;
      members.push_back(std::move(member));
    }
  }

  // The wording is that of PyTorch and Gloo.
  std::pair<std::string, std::string> words_of(const Mishap& mishap) const {
    const std::string patience = std::to_string(plan_.host_patience_ms);
    switch (mishap.kind) {
      case Mishap::Kind::kCaught:
        if (mishap.step->label == "retry") return {"OSError", "5, Input/output error"};
        return {"OutOfMemoryError", "CUDA out of memory. Tried to allocate 2.00 GiB."};
      case Mishap::Kind::kRaised:
        if (mishap.step->label == "bad sample") return {"ValueError", "cannot decode the sample"};
        return {"RuntimeError", "mat1 and mat2 shapes cannot be multiplied (4x33 and 32x32)"};
      case Mishap::Kind::kHostTimeout:
        if (mishap.step->action == Action::kHostBarrier)
          return {"RuntimeError", "[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting " + patience +
                                      "ms for recv operation to complete"};
        return {"torch.distributed.DistBackendError",
                "[1] is setting up NCCL communicator and retrieving ncclUniqueId from [0] via c10d key-value store by "
                "key '0', but store->get('0') got error: wait timeout after " +
                    patience + "ms, keys: /default_pg/0//cuda//0"};
      case Mishap::Kind::kHostLostPeer:
        return {"RuntimeError", "[gloo/transport/tcp/pair.cc:547] Connection closed by peer [10.0.0.1]:41234"};
      case Mishap::Kind::kWatchdogTimeout:
        return {"c10::DistBackendError",
                "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1, OpType=ALLREDUCE) ran for " +
                    std::to_string(plan_.patience_ms) + " milliseconds before timing out."};
      case Mishap::Kind::kWatchdogError: {
        const bool is_remote = history_.workers[mishap.worker].memberships.at(mishap.step->group).error == 6;
        return {"c10::DistBackendError",
                is_remote ? "NCCL error: remote process exited or there was a network error"
                          : "NCCL error: unhandled system error (run with NCCL_DEBUG=INFO for details)"};
      }
      default:
        return {};
    }
  }

  void add_exceptions(Recording& recording, const Mishap& mishap) const {
    Process& process = recording.process;
    const auto [type, message] = words_of(mishap);
    gputrace::Exception exception{.thread = recording.thread_of(mishap.worker),
                                  .time_ns = recording.stamp(mishap.time),
                                  .type = type,
                                  .message = message};
    process.last_seen_ns = std::max(process.last_seen_ns, exception.time_ns);
    if (mishap.kind == Mishap::Kind::kWatchdogTimeout || mishap.kind == Mishap::Kind::kWatchdogError) {
      exception.how = Raised::kThrown;
      exception.thread = recording.watchdog_thread();
      process.exceptions.push_back(exception);
      process.exceptions.push_back({Raised::kAbort, exception.thread, exception.time_ns + 1});
      return;
    }
    exception.site = recording.site_of_call(*mishap.step);
    exception.how = exception.thread == process.pid ? Raised::kUncaught : Raised::kUncaughtInThread;
    if (mishap.kind == Mishap::Kind::kCaught) exception.how = Raised::kReported;
    if (mishap.kind == Mishap::Kind::kAbort) exception.how = Raised::kAbort;
    process.exceptions.push_back(std::move(exception));
  }

  void add_sighting(Recording& recording, const ProcessPlan& planned) const {
    gputrace::Sighting sighting{.taken_ns = recording.stamp(recording.end - 200 * kMillisecond)};
    Time idle = INT64_MAX;
    for (const int worker : planned.workers) {
      const std::vector<Visit>& visits = history_.workers[worker].visits;
      if (visits.empty() || recording.end - visits.back().began < kQuietTime) return;
      const Visit& last = visits.back();
      if (last.ended != 0 || last.step->action == Action::kRaise) continue;
      // Without `gputrace run`, the report has only two quick looks.
      const Time still = plan_.is_under_run ? recording.end - last.began - kQuietTime / 2 : 50 * kMillisecond;
      const int thread = recording.thread_of(worker);
      sighting.threads.push_back(
          {thread, "python", thread == recording.process.pid, recording.site_of_call(*last.step), still});
      // CUDA and NCCL spin while they wait, and a checkpoint keeps the CPU busy.
      const bool sleeps =
          last.step->action == Action::kStick || last.step->action == Action::kHostBarrier || last.is_in_store;
      idle = std::min(idle, sleeps ? still : 0);
    }
    if (sighting.threads.empty()) return;
    sighting.idle_ns = idle;
    recording.process.sighting = std::move(sighting);
  }

  const Plan& plan_;
  const History& history_;
  Dice& dice_;
  Lines lines_;
  std::vector<Time> clock_offsets_;  // By host.
  std::vector<std::unique_ptr<Process>> processes_;
};

}  // namespace

std::vector<std::unique_ptr<Process>> evidence_of(const Plan& plan, const History& history, Dice& dice) {
  return Evidence(plan, history, dice).gather();
}

int process_with_pid(int pid) { return pid >= kFirstRankPid ? (pid - kFirstRankPid) / kPidsEach : -1; }

std::vector<std::string> losses_of(const Plan& plan, const History& history) {
  bool misses_host_wait = false;
  for (size_t worker = 0; worker < plan.workers.size(); ++worker)
    misses_host_wait = misses_host_wait || waits_on_host_unseen(plan, history, static_cast<int>(worker));
  const Losses& losses = plan.losses;
  const std::vector<std::pair<bool, std::string>> all = {
      {losses.wraps_rings, "wrapped-rings"},
      {!losses.missing_files.empty(), "missing-files"},
      {losses.skews_clocks, "skewed-clocks"},
      {losses.is_read_elsewhere, "read-elsewhere"},
      {losses.hides_launchers || losses.kills_all_at_once, "unrecorded-signals"},
      {misses_host_wait, "unseen-host-wait"},
  };
  std::vector<std::string> names;
  for (const auto& [applies, name] : all) {
    if (applies) names.push_back(name);
  }
  return names;
}

}  // namespace accuracy
