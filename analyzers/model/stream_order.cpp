#include "analyzers/model/stream_order.hpp"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "tracer/format/agreement.hpp"
#include "tracer/format/results.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostUnfinished = 256;
constexpr size_t kMostStreams = 1024;

// For each stream, the tick before which its work comes first.
using Horizon = std::vector<uint64_t>;

void merge(Horizon& into, const Horizon& from) {
  into.resize(std::max(into.size(), from.size()));
  for (size_t i = 0; i < from.size(); ++i) into[i] = std::max(into[i], from[i]);
}

bool covers(const Horizon& horizon, size_t stream, uint64_t ticks) {
  return stream < horizon.size() && horizon[stream] > ticks;
}

class Replay {
 public:
  explicit Replay(Process& process) : process_(process) {
    for (size_t i = 0; i < process.members.size(); ++i) member_index_[process.members[i].id] = i;
  }

  void run() {
    const Trace& trace = process_.trace;
    queued_.reserve(trace.collectives.size());
    given_up_at_ = find_final_abort();
    find_kernel_runs();
    auto call = trace.calls.begin();
    for (const Event* event : trace.collectives) {
      for (; call != trace.calls.end() && (*call)->begin < event->begin; ++call) on_call(**call);
      on_nccl_call(*event);
    }
    for (; call != trace.calls.end(); ++call) on_call(**call);
    conclude();
  }

 private:
  struct Stream {
    StreamKey key;
    std::shared_ptr<const Horizon> after = std::make_shared<Horizon>();  // What it has been told to wait for.
    std::vector<const Event*> kernels;
  };
  struct Queued {
    const Event* event;
    size_t member;
    size_t stream;
    uint64_t ticks;  // When it entered the stream; for a group, at the group's end.
    std::shared_ptr<const Horizon> after;
    const Event* blocked_in;
    bool enqueued;
  };
  struct Wait {
    Horizon horizon;
    const Event* event;
  };

  size_t index_of(const StreamKey& key) {
    if (const auto known = stream_index_.find(key); known != stream_index_.end()) return known->second;
    // Further streams are lumped together as one that never finishes.
    if (streams_.size() == kMostStreams) return kMostStreams - 1;
    streams_.push_back({key});
    return stream_index_[key] = streams_.size() - 1;
  }

  Horizon position(size_t stream, uint64_t ticks) const {
    Horizon horizon = *streams_[stream].after;
    horizon.resize(std::max(horizon.size(), stream + 1));
    if (stream != kMostStreams - 1) horizon[stream] = ticks;
    return horizon;
  }

  // Aborting a communicator releases its kernels. If the process did not carry on after that, they never finished.
  uint64_t find_final_abort() const {
    const Trace& trace = process_.trace;
    uint64_t first = UINT64_MAX;
    for (const Event* event : trace.collectives) {
      const bool carries_on = event->kind == Kind::kCreateCommunicator ||
                              (event->kind == Kind::kCollective && first != UINT64_MAX &&
                               trace.time_ns(event->begin) - trace.time_ns(first) > 5 * kSecond);
      if (carries_on) first = UINT64_MAX;
      if (event->kind == Kind::kEndCommunicator && trace.api_name(*event) == "ncclCommAbort")
        first = std::min(first, event->begin);
    }
    return process_.succeeded() ? UINT64_MAX : first;
  }

  // The kernel that faulted may be listed as having ended. After a fault, a run vouches only for what came before it.
  void find_kernel_runs() {
    const Trace& trace = process_.trace;
    for (const Span& span : trace.spans) {
      if (span.kind == Kind::kKernelRun && span.launched != 0 && span.end < given_up_at_) ran_.insert(span.launched);
    }
    faulted_ = !ran_.empty() && std::any_of(trace.calls.begin(), trace.calls.end(), [](const Event* call) {
      return call->failed() && cuda_result::is_sticky(call->result);
    });
  }

  bool returned_in_time(const Event& event) const { return event.returned() && event.end < given_up_at_; }

  void observe(const Event& event, Horizon horizon, uint64_t handle) {
    if (event.begin > given_up_at_) return;
    if (event.result == 0 && returned_in_time(event))
      merge(finished_, horizon);
    else if (!returned_in_time(event))
      blocked_.push_back({std::move(horizon), &event});
    else if (!event.failed())
      not_ready_[handle] = {std::move(horizon), &event};
  }

  void on_call(const Event& event) {
    if (event.has(wire::kCaptured)) return;
    const auto key = stream_of(event);
    const uint64_t object = event.has_handles() ? event.payload<wire::Handles>().object : 0;
    if (event.kind == Kind::kLaunch && key) {
      if (event.result == 0 && !event.has(wire::kInsideNccl)) streams_[index_of(*key)].kernels.push_back(&event);
      if (!event.returned()) observe(event, position(index_of(*key), event.begin), 0);
      if (ran_.contains(event.begin)) merge(finished_, position(index_of(*key), event.begin + (faulted_ ? 0 : 1)));
    } else if (event.kind == Kind::kRecordEvent && key) {
      marks_[object] = position(index_of(*key), event.begin);
    } else if (event.kind == Kind::kStreamWait && key && marks_.contains(object)) {
      Stream& stream = streams_[index_of(*key)];
      auto after = std::make_shared<Horizon>(*stream.after);
      merge(*after, marks_[object]);
      stream.after = std::move(after);
    } else if ((event.kind == Kind::kSyncEvent || event.kind == Kind::kPollEvent) && marks_.contains(object)) {
      observe(event, marks_[object], object);
    } else if (key && (event.kind == Kind::kSyncStream || event.kind == Kind::kPollStream ||
                       (event.kind == Kind::kCopy && (waits(event) || !returned_in_time(event))))) {
      observe(event, position(index_of(*key), event.begin), std::get<1>(*key));
    } else if (event.kind == Kind::kSyncDevice || (event.kind == Kind::kFree && !event.returned())) {
      const int device = event.kind == Kind::kFree ? event.device : event.payload<wire::Handles>().stream_device;
      Horizon horizon;
      for (size_t i = 0; i < streams_.size(); ++i) {
        if (std::get<0>(streams_[i].key) == device) merge(horizon, position(i, event.begin));
      }
      observe(event, std::move(horizon), 0);
    }
  }

  // A copy that has returned only proves something if its data reached the host.
  static bool waits(const Event& event) {
    const wire::Copy& copy = event.payload<wire::Copy>();
    const bool to_host =
        copy.direction == wire::Direction::kDeviceToHost ||
        (wire::is_owned_device_memory(copy.source.kind) && copy.destination.kind == wire::Memory::kUnknown);
    return to_host && copy.size != 0 && event.has(wire::kBlocking);
  }

  void on_nccl_call(const Event& event) {
    if (event.kind == Kind::kGroupEnd && !event.has(wire::kGrouped)) {
      for (const size_t index : std::exchange(grouped_[event.thread], {})) enqueue(queued_[index], event);
      for (const size_t index : std::exchange(grouped_creations_[event.thread], {})) created(index, event);
    }
    if (event.kind != Kind::kCollective && event.kind != Kind::kCreateCommunicator) return;
    const auto member = member_index_.find(event.payload<wire::CommunicatorCall>().communicator);
    if (member == member_index_.end()) return;
    if (event.kind == Kind::kCreateCommunicator) {
      created(member->second, event);
      if (event.has(wire::kGrouped)) grouped_creations_[event.thread].push_back(member->second);
    } else if (const auto key = stream_of(event); key && event.payload<wire::Collective>().sequence != 0) {
      queued_.push_back({&event, member->second, index_of(*key), UINT64_MAX});
      if (event.has(wire::kGrouped))
        grouped_[event.thread].push_back(queued_.size() - 1);
      else
        enqueue(queued_.back(), event);
    }
  }

  void created(size_t index, const Event& call) {
    Member& member = process_.members[index];
    member.stuck_creating = !call.returned() || (call.result != 0 && !call.failed() &&
                                                 member.record.state == wire::CommunicatorState::kCreating);
    if (call.returned()) member.created_ns = process_.trace.time_ns(call.end);
  }

  void enqueue(Queued& queued, const Event& call) {
    queued.ticks = call.begin;
    queued.after = streams_[queued.stream].after;
    queued.enqueued = returned_in_time(call);
    if (!queued.enqueued && call.begin < given_up_at_) queued.blocked_in = &call;
  }

  bool comes_first(size_t stream, uint64_t ticks, const Queued& later) const {
    return stream == later.stream ? ticks < later.ticks : later.after && covers(*later.after, stream, ticks);
  }

  Unfinished describe(const Queued& queued, const Operation& operation) const {
    Unfinished unfinished{queued.member, operation};
    const Event* waiting = queued.blocked_in;
    for (const Wait& wait : blocked_) {
      if (covers(wait.horizon, queued.stream, queued.ticks)) waiting = wait.event;
    }
    unfinished.blocks_host = waiting != nullptr;
    unfinished.waiting_site = waiting != nullptr ? waiting->site : operation.site;
    unfinished.awaited = waiting != nullptr || std::any_of(not_ready_.begin(), not_ready_.end(), [&](const auto& poll) {
                           return covers(poll.second.horizon, queued.stream, queued.ticks);
                         });
    const Event* ahead = nullptr;
    for (size_t stream = 0; stream < streams_.size(); ++stream) {
      const std::vector<const Event*>& kernels = streams_[stream].kernels;
      const auto later = std::partition_point(kernels.begin(), kernels.end(), [&](const Event* kernel) {
        return comes_first(stream, kernel->begin, queued);
      });
      if (later == kernels.begin() || covers(finished_, stream, later[-1]->begin)) continue;
      if (ahead == nullptr || later[-1]->begin > ahead->begin) ahead = later[-1];
    }
    if (ahead != nullptr) {
      unfinished.kernel_ahead = ahead->payload<wire::Launch>().kernel;
      unfinished.kernel_site = ahead->site;
    }
    return unfinished;
  }

  void conclude() {
    for (size_t i = 0; i < finished_.size(); ++i) process_.finished_until[streams_[i].key] = finished_[i];
    std::erase_if(not_ready_, [&](const auto& poll) {
      const Horizon& horizon = poll.second.horizon;
      for (size_t i = 0; i < horizon.size(); ++i) {
        if (horizon[i] != 0 && !covers(finished_, i, horizon[i] - 1)) return false;
      }
      return true;
    });
    const auto is_finished = [&](const Queued& queued) { return covers(finished_, queued.stream, queued.ticks); };
    // Without a wait there is nothing to say about them. With many, the ends of the queue matter most.
    const bool anything_waits =
        !blocked_.empty() || !not_ready_.empty() ||
        std::any_of(queued_.begin(), queued_.end(), [](const Queued& queued) { return queued.blocked_in != nullptr; });
    size_t left = queued_.size() - std::count_if(queued_.begin(), queued_.end(), is_finished);
    std::vector<const Queued*> listed;
    for (const Queued& queued : queued_) {
      const wire::Collective& call = queued.event->payload<wire::Collective>();
      const Progress progress = is_finished(queued) ? Progress::kFinished
                                : queued.enqueued   ? Progress::kEnqueued
                                                    : Progress::kCalled;
      Operation operation{call.sequence,
                          call.count,
                          process_.trace.time_ns(queued.event->begin),
                          queued.event->site,
                          static_cast<uint32_t>(call.digest),
                          call.root,
                          call.operation,
                          call.type,
                          call.reduction,
                          progress};
      if (progress != Progress::kFinished && anything_waits &&
          (left-- <= kMostUnfinished || listed.size() < kMostUnfinished)) {
        operation.unfinished = listed.size() + 1;
        process_.unfinished.push_back(describe(queued, operation));
        for (size_t i = listed.size(); i-- > 0 && process_.unfinished.back().behind.size() < 8;) {
          if (comes_first(listed[i]->stream, listed[i]->ticks, queued)) process_.unfinished.back().behind.push_back(i);
        }
        listed.push_back(&queued);
      }
      Member& member = process_.members[queued.member];
      std::vector<Operation>& operations =
          wire::is_transfer(call.operation) ? member.transfers[{call.operation, call.root}] : member.collectives;
      // A number that comes again was taken back, with all after it.
      while (!operations.empty() && operations.back().sequence >= call.sequence) operations.pop_back();
      if (wire::is_transfer(call.operation) || call.sequence <= member.record.collectives)
        operations.push_back(operation);
    }
  }

  Process& process_;
  std::unordered_map<wire::Id, size_t> member_index_;
  std::map<StreamKey, size_t> stream_index_;
  std::vector<Stream> streams_;
  std::unordered_map<uint64_t, Horizon> marks_;  // By event.
  std::unordered_map<int32_t, std::vector<size_t>> grouped_;
  std::unordered_map<int32_t, std::vector<size_t>> grouped_creations_;
  std::vector<Queued> queued_;
  uint64_t given_up_at_ = UINT64_MAX;
  std::unordered_set<uint64_t> ran_;  // Launches, by their begin, whose kernels CUPTI saw end.
  bool faulted_ = false;
  Horizon finished_;
  std::vector<Wait> blocked_;
  std::unordered_map<uint64_t, Wait> not_ready_;
};

}  // namespace

std::optional<StreamKey> stream_of(const Event& event) {
  const auto key = [&](const auto& payload) {
    return StreamKey(payload.stream_device >= 0 ? payload.stream_device : event.device, payload.stream,
                     payload.stream == wire::kPerThreadStream ? event.thread : 0);
  };
  if (event.kind == Kind::kLaunch) return key(event.payload<wire::Launch>());
  if (event.kind == Kind::kCopy || event.kind == Kind::kFill) return key(event.payload<wire::Copy>());
  if (event.kind == Kind::kCollective) return key(event.payload<wire::Collective>());
  if (event.has_handles() && event.payload<wire::Handles>().stream != 0) return key(event.payload<wire::Handles>());
  return std::nullopt;
}

int device_concerned(const Event& event) {
  if (const auto stream = stream_of(event)) return std::get<0>(*stream);
  if (!event.has_handles()) return event.device;
  const int device =
      std::max(event.payload<wire::Handles>().stream_device, event.payload<wire::Handles>().object_device);
  return device >= 0 ? device : event.device;
}

void read_operations(Process& process) { Replay(process).run(); }

}  // namespace gputrace
