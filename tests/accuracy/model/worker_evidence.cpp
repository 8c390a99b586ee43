#include "tests/accuracy/model/worker_evidence.hpp"

#include <bit>
#include <set>

namespace accuracy {
namespace {

using gputrace::Api;
using gputrace::Call;
using gputrace::CallKind;
using gputrace::Grip;
using gputrace::Progress;
using gputrace::WaitKind;

constexpr uint8_t kFloat = 7;
constexpr uint8_t kSum = 0;
constexpr uint8_t kNoReduction = 255;
constexpr int kNotReady = 600;
constexpr Time kRecordedPollPeriod = 1000 * kMillisecond;  // The shim records an unchanged answer no more often.
constexpr Time kFirstPollDelay = 50 * kMillisecond;

// For each stream, the last task that must end first.
using Horizon = std::map<int, int>;

uint32_t digest_after(uint32_t digest, const Message& message) {
  for (const uint64_t part : {static_cast<uint64_t>(message.kind), message.count, static_cast<uint64_t>(message.peer)})
    digest = std::rotl(digest ^ static_cast<uint32_t>(part + 1), 13) * 0x9e3779b1;
  return digest;
}

// 1, 2, 3, 4, 6, 8, 12...
bool is_checkpoint(uint64_t sequence) { return (sequence >> std::countr_zero(sequence)) <= 3; }

std::string nccl_name(OperationKind kind) {
  constexpr const char* kNames[] = {"AllReduce", "Reduce", "ReduceScatter", "Broadcast", "AllGather",
                                    "AlltoAll",  "Gather", "Scatter",       "Send",      "Recv"};
  return std::string("nccl") + kNames[static_cast<size_t>(kind)];
}

class WorkerEvidence {
 public:
  WorkerEvidence(Recording& recording, int worker, const WorkerHistory& history)
      : recording_(recording),
        process_(recording.process),
        worker_(worker),
        history_(history),
        tasks_(history.tasks),
        thread_(recording.thread_of(worker)),
        device_(recording.plan.workers[worker].device),
        operations_(tasks_.size()) {}

  void record() {
    for (size_t id = 0; id < tasks_.size(); ++id) {
      if (tasks_[id].communicates()) add_operations(static_cast<int>(id));
    }
    for (const Visit& visit : history_.visits) add_calls(visit);
    add_error_reads();
    if (process_.succeeded()) return;
    for (size_t id = 0; id < tasks_.size(); ++id) add_batch(static_cast<int>(id));
    if (!history_.visits.empty() && history_.visits.back().ended == 0) add_host_wait(history_.visits.back());
    for (const int id : history_.watched) add_watched_wait(id);
  }

 private:
  gputrace::Member& member_of(int group) { return process_.members[recording_.member_id(worker_, group) - 1]; }

  // An abort ends its kernels, so a later wait says nothing of those that had not been seen to finish.
  bool was_released(const Task& task) const {
    if (!task.communicates()) return false;
    const Membership& membership = history_.memberships.at(task.step->group);
    return membership.was_aborted && (task.ends == 0 || task.ends > membership.closed);
  }

  Progress progress_of(const Task& task) const {
    if (task.enqueued == 0) return Progress::kCalled;
    return task.was_seen_done && !was_released(task) ? Progress::kFinished : Progress::kEnqueued;
  }

  void add_operations(int id) {
    const Task& task = tasks_[id];
    const int group = task.step->group;
    gputrace::Member& member = member_of(group);
    member.used_in_graphs = member.used_in_graphs || task.replay != nullptr;
    const bool is_kept = task.called >= recording_.operations_since;
    for (const Message& message : task.step->messages) {
      gputrace::Operation operation{.count = message.count,
                                    .called_ns = recording_.stamp(task.called),
                                    .site = recording_.site_of_call(*task.step),
                                    .root = message.peer,
                                    .kind = message.kind,
                                    .type = kFloat,
                                    .reduction = reduces(message.kind) ? kSum : kNoReduction,
                                    .progress = progress_of(task)};
      if (is_transfer(message.kind)) {
        ++member.transfer_count;
        operation.sequence = ++transfer_counts_[{group, {message.kind, message.peer}}];
        if (is_kept) member.transfers[{message.kind, message.peer}].push_back(operation);
      } else {
        ++process_.collective_count;
        operation.sequence = ++member.collective_count;
        digests_[group] = digest_after(digests_[group], message);
        operation.digest = digests_[group];
        if (is_checkpoint(operation.sequence)) member.checkpoints.emplace_back(operation.sequence, operation.digest);
        if (is_kept) member.collectives.push_back(operation);
      }
      operations_[id].push_back(operation);
    }
  }

  // The calls.

  uint16_t name_of(const std::string& name) {
    for (const auto& [id, known] : process_.call_names) {
      if (known == name) return id;
    }
    const auto id = static_cast<uint16_t>(process_.call_names.size());
    process_.call_names[id] = name;
    return id;
  }

  Call call_of(CallKind kind, const std::string& name, const Visit& visit) {
    return {.kind = kind,
            .api = name.starts_with("nccl") ? Api::kNccl : Api::kRuntime,
            .returned = visit.ended != 0,
            .name = name_of(name),
            .device = static_cast<int16_t>(device_),
            .work_device = static_cast<int16_t>(device_),
            .thread = thread_,
            .site = recording_.site_of_call(*visit.step),
            .begin_ns = recording_.stamp(visit.began),
            .end_ns = recording_.stamp(visit.ended)};
  }

  void add(Call call) {
    process_.last_seen_ns = std::max(process_.last_seen_ns, call.latest_ns());
    if (call.kind != CallKind::kPoll && call.kind != CallKind::kCommunicatorError) {
      process_.progress_ns[thread_] = call.latest_ns();
      last_began_ns_ = call.begin_ns;
    }
    const Time since = call.is_nccl() ? recording_.operations_since : recording_.calls_since;
    // A thread's newest chunk is never overwritten, and a failed call is kept apart.
    const bool is_kept = call.begin_ns >= recording_.stamp(since) || !call.returned || call.failed();
    if (is_kept) process_.calls.push_back(std::move(call));
  }

  void add_on_communicator(Call call, int group, const gputrace::Operation& operation = {}) {
    call.details = Call::OnCommunicator{member_of(group).id, static_cast<int16_t>(device_), operation};
    add(std::move(call));
  }

  void add_launch(const Visit& visit) {
    const bool is_graph = visit.step->action == Action::kReplay;
    Call call = is_graph ? call_of(CallKind::kGraphLaunch, "cudaGraphLaunch", visit)
                         : call_of(CallKind::kLaunch, "cudaLaunchKernel", visit);
    call.finished = tasks_[visit.task].was_seen_done;
    process_.used_devices |= 1ULL << device_;
    if (is_graph) {
      ++process_.graph_launch_count;
    } else {
      const uint32_t kernel = recording_.kernel(visit.step->label);
      call.details = Call::Launch{.kernel = kernel, .blocks = 1, .threads = 1, .stream_device = call.device};
      ++process_.kernels[kernel].launches;
      ++process_.launch_count;
    }
    add(std::move(call));
  }

  void add_calls(const Visit& visit) {
    const Step& step = *visit.step;
    switch (step.action) {
      case Action::kJoin:
      case Action::kSplit: {
        if (visit.is_in_store) return;
        const char* name = step.action == Action::kJoin ? "ncclCommInitRankConfig" : "ncclCommSplit";
        Call call = call_of(CallKind::kCreateCommunicator, name, visit);
        call.begin_ns = member_of(step.group).began_ns;
        return add_on_communicator(call, step.group);
      }
      case Action::kDestroy:
        return add_on_communicator(call_of(CallKind::kEndCommunicator, "ncclCommDestroy", visit), step.group);
      case Action::kAbort:
        return add_on_communicator(call_of(CallKind::kEndCommunicator, "ncclCommAbort", visit), step.group);
      case Action::kLaunch:
      case Action::kReplay:
        return add_launch(visit);
      case Action::kCommunicate:
        for (const gputrace::Operation& operation : operations_[visit.task]) {
          Call call = call_of(CallKind::kCollective, nccl_name(operation.kind), visit);
          call.grouped = step.messages.size() > 1;
          call.finished = operation.progress == Progress::kFinished;
          add_on_communicator(call, step.group, operation);
        }
        return;
      case Action::kAwait:
        return add(call_of(CallKind::kBookkeeping, "cudaStreamWaitEvent", visit));
      case Action::kSynchronize:
        if (recording_.plan.polls_streams) return add_stream_poll(visit);
        return add(call_of(CallKind::kSynchronize, "cudaStreamSynchronize", visit));
      default:
        return;
    }
  }

  Time last_poll_since(Time first) const {
    return first + std::max<Time>(recording_.end - first, 0) / kRecordedPollPeriod * kRecordedPollPeriod;
  }

  void add_stream_poll(const Visit& visit) {
    Call call = call_of(CallKind::kPoll, "cudaStreamQuery", visit);
    call.result = call.returned ? 0 : kNotReady;
    call.begin_ns = recording_.stamp(call.returned ? visit.ended : last_poll_since(visit.began));
    call.returned = true;
    add(std::move(call));
  }

  void add_error_reads() {
    for (const auto& [group, membership] : history_.memberships) {
      if (membership.error_seen == 0) continue;
      const Time time = membership.error_seen - 1;
      Call call = call_of(CallKind::kCommunicatorError, "ncclCommGetAsyncError", {membership.step, time, time});
      call.result = membership.error;
      call.site = {};
      if (!membership.was_aborted) call.thread = recording_.watchdog_thread();
      member_of(group).error = membership.error;
      add_on_communicator(call, group);
    }
  }

  // The work in flight.

  // Streams are ordered by events, and that is unknown once their calls are overwritten.
  void extend(Horizon& horizon, const std::vector<int>& ids, int stream, Time ordered_at) const {
    for (const int id : ids) {
      if (tasks_[id].was_seen_done || (tasks_[id].stream != stream && ordered_at < recording_.calls_since)) continue;
      for (const auto& [other, last] : horizons_[id]) horizon[other] = std::max(horizon[other], last);
      horizon[tasks_[id].stream] = std::max(horizon[tasks_[id].stream], id);
    }
  }

  std::vector<size_t> last_batches(const Horizon& horizon) const {
    std::vector<size_t> batches;
    for (const auto& [stream, last] : horizon) {
      const auto known = batches_.find(stream);
      if (known == batches_.end()) continue;
      const auto later = known->second.upper_bound(last);
      if (later != known->second.begin()) batches.push_back(std::prev(later)->second);
    }
    return batches;
  }

  // The trace cannot see into a graph, so each of its parts stands for its launch.
  std::optional<gputrace::Work> work_of(const Task& task) {
    if (task.was_seen_done || task.called < recording_.calls_since) return std::nullopt;
    const int64_t launched_ns = recording_.stamp(task.called);
    if (task.replay != nullptr) return gputrace::Work{0, recording_.site(*task.replay), launched_ns};
    if (task.communicates()) return std::nullopt;
    return gputrace::Work{recording_.kernel(task.step->label), recording_.site(*task.step), launched_ns};
  }

  // Kernels run on the compute stream only. Newest first.
  std::vector<gputrace::Work> kernels_within(const Horizon& horizon, size_t most = SIZE_MAX) {
    std::vector<gputrace::Work> works;
    const auto last = horizon.find(kComputeStream);
    for (int id = last != horizon.end() ? last->second : -1; id >= 0 && works.size() < most; --id) {
      if (tasks_[id].stream != kComputeStream) continue;
      if (tasks_[id].was_seen_done) break;
      if (const auto work = work_of(tasks_[id])) works.push_back(*work);
    }
    return works;
  }

  void add_batch(int id) {
    const Task& task = tasks_[id];
    Horizon& horizon = horizons_.emplace_back();
    if (task.was_seen_done) return;
    extend(horizon, task.after, task.stream, task.called);
    if (!task.communicates() || task.called < recording_.operations_since || was_released(task)) return;
    gputrace::Batch batch{
        .enqueued = task.enqueued != 0, .behind = last_batches(horizon), .kernel_ahead = work_of(task)};
    const std::vector<gputrace::Work> ahead = kernels_within(horizon, 1);
    if (!batch.kernel_ahead && !ahead.empty()) batch.kernel_ahead = ahead[0];
    for (const gputrace::Operation& operation : operations_[id])
      batch.items.push_back({member_of(task.step->group).id, operation});
    batches_[task.stream][id] = process_.batches.size();
    process_.batches.push_back(std::move(batch));
  }

  // The waits.

  void wait_for(gputrace::Wait& wait, const Horizon& horizon) {
    wait.batches = last_batches(horizon);
    std::vector<gputrace::Work> works = kernels_within(horizon);
    std::ranges::reverse(works);
    std::set<uint32_t> listed;
    for (const gputrace::Work& work : works) {
      if (listed.insert(work.kernel).second) wait.kernels.push_back(work);
    }
  }

  void add_poll_wait(gputrace::Wait wait, Time first_poll) {
    wait.since_ns = std::max(recording_.stamp(first_poll), last_began_ns_);
    wait.seen_ns = recording_.stamp(last_poll_since(first_poll));
    process_.last_seen_ns = std::max(process_.last_seen_ns, wait.seen_ns);
    const bool is_about_something = !wait.batches.empty() || !wait.maybe_batches.empty() || !wait.kernels.empty();
    if (is_about_something) process_.waits.push_back(std::move(wait));
  }

  void add_host_wait(const Visit& visit) {
    const Step& step = *visit.step;
    gputrace::Wait wait{.thread = thread_, .device = device_, .site = recording_.site_of_call(step)};
    wait.since_ns = recording_.stamp(visit.began);
    Horizon horizon;
    if (step.action == Action::kSynchronize) {
      extend(horizon, visit.awaited, kComputeStream, visit.began);
      wait_for(wait, horizon);
      if (recording_.plan.polls_streams) {
        wait.grip = Grip::kPolling;
        return add_poll_wait(std::move(wait), visit.began);
      }
    } else if (step.action == Action::kCommunicate) {
      wait.kind = WaitKind::kNcclCall;
      wait.member = member_of(step.group).id;
      wait.batches = last_batches({{tasks_[visit.task].stream, visit.task}});
    } else if (step.action == Action::kJoin && !visit.is_in_store) {
      wait.kind = WaitKind::kCreation;
      wait.member = member_of(step.group).id;
      wait.since_ns = member_of(step.group).began_ns;
    } else if (step.action == Action::kSplit) {
      const gputrace::Member& parent = member_of(recording_.plan.groups[step.group].parent);
      wait.kind = WaitKind::kSplit;
      wait.member = parent.id;
      wait.number = parent.splits.value_or(0);
    } else if (step.action == Action::kDestroy) {
      wait.kind = WaitKind::kTeardown;
      wait.member = member_of(step.group).id;
      for (const int id : visit.awaited) wait_for(wait, {{tasks_[id].stream, id}});
    } else {
      return;
    }
    wait.seen_ns = wait.since_ns;
    process_.waits.push_back(std::move(wait));
  }

  void add_watched_wait(int id) {
    const Task& task = tasks_[id];
    const Time first_poll = task.enqueued + kFirstPollDelay;
    if (task.was_seen_done || first_poll > recording_.end) return;
    gputrace::Wait wait{.grip = Grip::kWatched, .thread = recording_.watchdog_thread(), .device = device_};
    if (task.enqueued >= recording_.calls_since) {
      Horizon horizon = horizons_[id];
      horizon[task.stream] = id;
      wait_for(wait, horizon);
    } else {
      for (const auto& [stream, batches] : batches_) {
        const size_t last = batches.rbegin()->second;
        if (process_.batches[last].enqueued) wait.maybe_batches.push_back(last);
      }
    }
    add_poll_wait(std::move(wait), first_poll);
  }

  Recording& recording_;
  gputrace::Process& process_;
  int worker_;
  const WorkerHistory& history_;
  const std::vector<Task>& tasks_;
  int thread_;
  int device_;
  int64_t last_began_ns_ = 0;

  std::vector<std::vector<gputrace::Operation>> operations_;  // By task, as is the next.
  std::vector<Horizon> horizons_;
  std::map<int, uint32_t> digests_;                                        // By group.
  std::map<std::pair<int, gputrace::Channel>, uint64_t> transfer_counts_;  // By group and channel.
  std::map<int, std::map<int, size_t>> batches_;                           // Their indices, by stream and task.
};

}  // namespace

void record_worker(Recording& recording, int worker, const WorkerHistory& history) {
  WorkerEvidence(recording, worker, history).record();
}

}  // namespace accuracy
