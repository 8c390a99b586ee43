#include "tests/accuracy/model/gpus.hpp"

namespace accuracy {
namespace {

// NCCL keeps this many small sends for a receiver that has not come yet.
constexpr size_t kBufferedSends = 8;
constexpr uint64_t kLargestBufferedCount = 128 * 1024;

constexpr int kSystemError = 2;

}  // namespace

Gpus::Gpus(const Plan& plan, History& history)
    : plan_(plan), history_(history), gpus_(plan.workers.size()), fabrics_(plan.groups.size()) {}

const Sabotage* Gpus::sabotage_of(int worker, const Step& step) {
  const bool communicates = step.action == Action::kCommunicate;
  const std::string kernel = communicates ? kNcclKernel : step.label;
  const int runs = ++gpus_[worker].kernel_runs[kernel];
  const int runs_in_group = communicates ? ++gpus_[worker].communications[step.group] : 0;
  for (const Sabotage& sabotage : plan_.sabotage) {
    if (sabotage.worker != worker || sabotage.kernel != kernel) continue;
    const bool is_due =
        sabotage.is_error() ? sabotage.group == step.group && sabotage.nth == runs_in_group : sabotage.nth == runs;
    if (is_due) return &sabotage;
  }
  return nullptr;
}

int Gpus::add_task(int worker, const Step& step, const Step* replay, Time now) {
  std::vector<Task>& tasks = history_.workers[worker].tasks;
  const int id = static_cast<int>(tasks.size());
  // A graph runs as a chain on the stream that it is launched into.
  const bool is_aside = step.group >= 0 && plan_.groups[step.group].has_own_stream && replay == nullptr;
  Task task{&step, replay, is_aside ? step.group : kComputeStream};
  Stream& compute = gpus_[worker].streams[kComputeStream];
  Stream& stream = gpus_[worker].streams[task.stream];
  task.after = stream.tail;
  task.called = now;
  task.sabotage = sabotage_of(worker, step);
  if (is_aside) task.after.insert(task.after.end(), compute.tail.begin(), compute.tail.end());
  if (is_aside && step.is_async) stream.unawaited.push_back(id);
  if (is_aside && !step.is_async) compute.tail.push_back(id);
  stream.tail = {id};
  tasks.push_back(std::move(task));
  return id;
}

void Gpus::enqueue(int worker, int task, Time now) {
  history_.workers[worker].tasks[task].enqueued = now;
  gpus_[worker].streams[history_.workers[worker].tasks[task].stream].queue.push_back(task);
}

void Gpus::await(int worker, int group) {
  std::deque<int>& unawaited = gpus_[worker].streams[group].unawaited;
  if (unawaited.empty()) return;
  gpus_[worker].streams[kComputeStream].tail.push_back(unawaited.front());
  unawaited.pop_front();
}

Gpus::Channel& Gpus::channel_of(int worker, int group, const Message& message) {
  const int peer = plan_.groups[group].workers[message.peer];
  const bool sends = message.kind == OperationKind::kSend;
  return fabrics_[group].channels[sends ? std::pair(worker, peer) : std::pair(peer, worker)];
}

bool Gpus::connect(int worker, const Step& step) {
  if (step.is_collective()) {
    std::set<int>& connected = fabrics_[step.group].connected;
    connected.insert(worker);
    return !plan_.connects_lazily || connected.size() == plan_.groups[step.group].workers.size();
  }
  bool is_complete = true;
  for (const Message& message : step.messages) {
    Channel& channel = channel_of(worker, step.group, message);
    (message.kind == OperationKind::kSend ? channel.has_sender : channel.has_receiver) = true;
    is_complete = is_complete && channel.has_sender && channel.has_receiver;
  }
  return is_complete;
}

void Gpus::start(int worker, Task& task, Time now) {
  task.started = now;
  const Step& step = *task.step;
  if (task.sabotage != nullptr) {
    const Sabotage::Kind kind = task.sabotage->kind;
    if (kind == Sabotage::Kind::kSlow) task.ends = now + task.sabotage->milliseconds * kMillisecond;
    if (task.sabotage->is_error())
      history_.workers[worker].memberships[step.group].error =
          kind == Sabotage::Kind::kSystemError ? kSystemError : kRemoteError;
  } else if (!task.communicates()) {
    task.ends = now + step.milliseconds * kMillisecond;
  } else if (step.is_collective()) {
    std::vector<Message>& started = fabrics_[step.group].collectives[worker];
    task.turns = {started.size()};
    started.push_back(step.messages[0]);
  } else {
    for (const Message& message : step.messages) {
      Channel& channel = channel_of(worker, step.group, message);
      std::vector<uint64_t>& started = message.kind == OperationKind::kSend ? channel.sends : channel.receives;
      task.turns.push_back(started.size());
      started.push_back(message.count);
    }
  }
}

bool Gpus::collective_can_end(const Task& task) {
  const Message& own = task.step->messages[0];
  return std::ranges::all_of(plan_.groups[task.step->group].workers, [&](int member) {
    const std::vector<Message>& started = fabrics_[task.step->group].collectives[member];
    if (started.size() <= task.turns[0]) return false;
    const Message& other = started[task.turns[0]];
    return plan_.finishes_mismatches || (other.kind == own.kind && other.count == own.count && other.peer == own.peer);
  });
}

bool Gpus::transfer_can_end(int worker, const Task& task, size_t index) {
  const Message& message = task.step->messages[index];
  const Channel& channel = channel_of(worker, task.step->group, message);
  const size_t turn = task.turns[index];
  const bool fits_buffer = message.count <= kLargestBufferedCount && turn < channel.receives.size() + kBufferedSends;
  if (message.kind == OperationKind::kSend && fits_buffer) return true;
  return turn < channel.sends.size() && turn < channel.receives.size() && channel.sends[turn] == channel.receives[turn];
}

bool Gpus::can_end(int worker, const Task& task) {
  if (!task.communicates()) return false;
  if (history_.workers[worker].memberships[task.step->group].was_aborted) return true;
  if (task.sabotage != nullptr) return false;
  if (task.step->is_collective()) return collective_can_end(task);
  for (size_t index = 0; index < task.turns.size(); ++index) {
    if (!transfer_can_end(worker, task, index)) return false;
  }
  return true;
}

bool Gpus::advance(int worker, Time now) {
  std::vector<Task>& tasks = history_.workers[worker].tasks;
  bool changed = false;
  for (auto& [name, stream] : gpus_[worker].streams) {
    while (!stream.queue.empty()) {
      Task& task = tasks[stream.queue.front()];
      if (task.started == 0) {
        if (!std::ranges::all_of(task.after, [&](int earlier) { return tasks[earlier].is_done; })) break;
        start(worker, task, now);
        changed = true;
      }
      if (task.ends == 0 && can_end(worker, task)) task.ends = now + kMillisecond;
      if (task.ends == 0 || task.ends > now) break;
      task.is_done = true;
      stream.queue.pop_front();
      changed = true;
    }
  }
  return changed;
}

Time Gpus::next_end(int worker) const {
  Time earliest = 0;
  for (const auto& [name, stream] : gpus_[worker].streams) {
    const Time ends = stream.queue.empty() ? 0 : history_.workers[worker].tasks[stream.queue.front()].ends;
    if (ends != 0 && (earliest == 0 || ends < earliest)) earliest = ends;
  }
  return earliest;
}

}  // namespace accuracy
