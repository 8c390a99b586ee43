#include "analyzers/sources/replay.hpp"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "analyzers/sources/wait_tracker.hpp"

namespace gputrace {
namespace {

using wire::Kind;

constexpr size_t kMostUncountedRuns = 256;
// A process that still calls collectives this long after an abort has recovered from it.
constexpr int64_t kWindingDown = 5 * kSecond;

// Watchdogs and frameworks ask questions and select devices all the time, wherever the program is.
bool is_progress(const Event& event) {
  if (event.has(wire::kInsideNccl)) return false;
  switch (event.kind) {
    case Kind::kLaunch:
    case Kind::kGraphLaunch:
    case Kind::kModuleLoad:
    case Kind::kAllocate:
    case Kind::kFree:
    case Kind::kCopy:
    case Kind::kFill:
    case Kind::kRecordEvent:
    case Kind::kStreamWait:
    case Kind::kSyncDevice:
    case Kind::kSyncStream:
    case Kind::kSyncEvent:
    case Kind::kCreateCommunicator:
    case Kind::kEndCommunicator:
    case Kind::kCollective:
    case Kind::kGroupEnd:
    case Kind::kMeetMembers:
    case Kind::kAwaitSignal:
      return true;
    default:
      return false;
  }
}

// A copy that has returned only proves something if its data reached the host.
bool waits_for_its_stream(const Event& event) {
  const wire::Copy& copy = event.payload<wire::Copy>();
  const bool to_host = copy.direction == Direction::kDeviceToHost ||
                       (is_owned_device_memory(copy.source.kind) && copy.destination.kind == Memory::kUnknown);
  return to_host && copy.size != 0 && event.has(wire::kBlocking);
}

class Replay {
 public:
  Replay(const Trace& trace, Process& process) : trace_(trace), process_(process) {
    find_last_fresh_start();
    for (const auto& kind : trace.all<wire::StreamKind>()) {
      if (trace.complete_since != 0 && !trace.has(wire::kLacksStreamKinds))
        order_.note_creation({kind.device, kind.stream, 0}, kind.is_blocking != 0);
    }
    for (const Span& span : trace.spans) {
      if (span.kind == Kind::kKernelRun && span.launched != 0) run_ends_[span.launched] = span.end;
    }
    faulted_ = !run_ends_.empty() && std::ranges::any_of(trace.calls, [](const Event* call) {
      return call->failed() && cuda_result::is_sticky(call->result);
    });
  }

  StreamOrder run(size_t most_batches) {
    queue_.reserve(trace_.collectives.size());
    auto call = trace_.calls.begin();
    for (const Event* event : trace_.collectives) {
      for (; call != trace_.calls.end() && (*call)->begin < event->begin; ++call) take(**call);
      take(*event);
    }
    for (; call != trace_.calls.end(); ++call) take(**call);
    if (gave_up_ == nullptr) waits_.advance_to(UINT64_MAX);

    for (const auto& [thread, ticks] : waits_.thread_progress()) process_.progress_ns[thread] = trace_.time_ns(ticks);
    record_operations();
    if (!process_.succeeded())
      add_work_in_flight(trace_, order_, queue_, waits_.open_waits(gave_up_), most_batches, process_);
    return std::move(order_);
  }

 private:
  // The process recovered from any abort before this tick: it went on to create a communicator, or to work for long.
  void find_last_fresh_start() {
    if (process_.succeeded()) fresh_start_ns_ = INT64_MAX;
    for (auto event = trace_.collectives.rbegin(); event != trace_.collectives.rend(); ++event) {
      const int64_t time_ns = trace_.time_ns((*event)->begin);
      if (time_ns <= fresh_start_ns_) return;
      if ((*event)->kind == Kind::kCreateCommunicator) fresh_start_ns_ = time_ns;
      if ((*event)->kind == Kind::kCollective && !(*event)->failed())
        fresh_start_ns_ = std::max(fresh_start_ns_, time_ns - kWindingDown);
    }
  }

  Member* member_of(wire::Id id) {
    const auto found = std::ranges::lower_bound(process_.members, id, {}, &Member::id);
    return found != process_.members.end() && found->id == id ? &*found : nullptr;
  }

  void take(const Event& event) {
    if (event.has(wire::kCaptured)) return take_captured(event);
    // Aborting a communicator releases its kernels, so nothing that follows shows that they finished.
    if (gave_up_ != nullptr) return take_after_giving_up(event);
    waits_.advance_to(event.begin);
    if (event.has_communicator() || event.kind == Kind::kGroupEnd)
      take_nccl_call(event);
    else
      take_cuda_call(event);
    if (is_progress(event) && gave_up_ == nullptr) waits_.note_progress(event);
  }

  void take_captured(const Event& event) {
    if (Member* member = event.kind == Kind::kCollective ? member_of(communicator_of(event)) : nullptr)
      member->used_in_graphs = true;
    if (gave_up_ == nullptr) waits_.note_progress(event);
  }

  void take_after_giving_up(const Event& event) {
    Member* member = event.has_communicator() ? member_of(communicator_of(event)) : nullptr;
    if (member != nullptr && event.kind == Kind::kCollective) leave_out(*member, event);
    if (member != nullptr && event.kind == Kind::kEndCommunicator) note_closing(*member, event);
  }

  static wire::Id communicator_of(const Event& event) { return event.payload<wire::CommunicatorCall>().communicator; }

  OpenWait wait_in(const Event& event, WaitKind kind) const {
    const int64_t since_ns = trace_.time_ns(event.begin);
    return {{kind, Grip::kBlocked, event.thread, device_concerned(event), site_of(event.site), since_ns, since_ns}};
  }

  void take_cuda_call(const Event& event) {
    const auto key = stream_of(event);
    const uint64_t object = event.has_handles() ? event.payload<wire::Handles>().object : 0;
    if (event.kind == Kind::kCreateStream && key && event.payload<wire::Handles>().detail != 0)
      return order_.note_creation(*key, event.payload<wire::Handles>().detail == wire::kBlockingStream);
    if (event.kind == Kind::kSyncEvent || event.kind == Kind::kPollEvent) return observe_event(event, object);
    if (key && is_queued_on_stream(event)) return take_stream_call(event, order_.index_of(*key), object);
    // Frees wait for the whole GPU, and so may allocations and the loading of modules.
    const bool waits_for_gpu = event.kind == Kind::kSyncDevice || (!event.returned() && is_progress(event));
    if (!waits_for_gpu) return;
    OpenWait open = wait_in(event, WaitKind::kGpu);
    open.horizon = order_.whole_device(open.wait.device, event.begin);
    waits_.enter(event, std::move(open), event.kind == Kind::kSyncDevice);
  }

  static bool is_queued_on_stream(const Event& event) {
    return event.kind == Kind::kLaunch || event.kind == Kind::kGraphLaunch || event.kind == Kind::kCopy ||
           event.kind == Kind::kFill || event.kind == Kind::kRecordEvent || event.kind == Kind::kStreamWait ||
           event.kind == Kind::kSyncStream || event.kind == Kind::kPollStream;
  }

  void take_stream_call(const Event& event, size_t stream, uint64_t object) {
    const bool only_asks = event.kind == Kind::kSyncStream || event.kind == Kind::kPollStream;
    if (!only_asks || order_.streams()[stream].is_legacy()) order_.take_turn(stream, event.begin);
    if (event.kind == Kind::kLaunch || event.kind == Kind::kGraphLaunch) take_launch(event, stream);
    if (event.kind == Kind::kStreamWait) order_.wait_for_event(stream, object);
    if (event.kind == Kind::kRecordEvent) {
      order_.record_event(object, stream, event.begin);
      waits_.forget_polls(Kind::kPollEvent, object);
    }

    const bool proves_finished = only_asks || (event.kind == Kind::kCopy && waits_for_its_stream(event));
    // Any other call stalls when the GPU's queue is full.
    const bool stalls = !event.returned() || (event.kind == Kind::kCopy && event.end > event.begin);
    if (!proves_finished && !stalls) return;
    OpenWait open = wait_in(event, WaitKind::kGpu);
    open.horizon = order_.position(stream, event.begin);
    open.through_legacy = order_.streams()[stream].is_legacy();
    if (event.kind == Kind::kPollStream) return waits_.take_poll(event, stream, std::move(open));
    waits_.enter(event, std::move(open), proves_finished);
  }

  void take_launch(const Event& event, size_t stream) {
    if (event.result == 0 && !event.has(wire::kInsideNccl)) order_.add_launch(stream, event);
    const auto run = run_ends_.find(event.begin);
    if (run == run_ends_.end()) return;
    // The kernel that faulted may be listed as having ended. After a fault, a run vouches only for what came before it.
    ran_.emplace_back(run->second, order_.position(stream, event.begin + (faulted_ ? 0 : 1)));
    if (ran_.size() > kMostUncountedRuns) count_runs_until(event.begin);
  }

  void count_runs_until(uint64_t ticks) {
    std::erase_if(ran_, [&](const auto& run) {
      if (run.first < ticks) order_.finished.merge(run.second);
      return run.first < ticks;
    });
  }

  void observe_event(const Event& event, uint64_t object) {
    OpenWait open = wait_in(event, WaitKind::kGpu);
    const Horizon* mark = order_.mark_of(object);
    if (mark != nullptr) open.horizon = *mark;
    open.order_is_unknown = mark == nullptr && (event.kind == Kind::kSyncEvent || trace_.complete_since != 0);
    if (event.kind == Kind::kPollEvent) return waits_.take_poll(event, object, std::move(open));
    waits_.enter(event, std::move(open), true);
  }

  void take_nccl_call(const Event& event) {
    if (event.kind == Kind::kGroupEnd) {
      if (!event.has(wire::kGrouped)) end_group(event);
      return;
    }
    Member* member = member_of(communicator_of(event));
    if (event.kind == Kind::kCreateCommunicator) return take_creation(event, member);
    if (member == nullptr) return;
    if (event.kind == Kind::kCollective) take_operation(event, *member);
    if (event.kind == Kind::kAwaitSignal) take_signal_wait(event, *member);
    if (event.kind == Kind::kEndCommunicator) take_closing(event, *member);
    if (event.kind == Kind::kAwaitCommunicator) take_state_poll(event, *member);
    if (event.kind == Kind::kMeetMembers) {
      member->thread = event.thread;
      begin_nccl_wait(event, nccl_wait(event, WaitKind::kMeeting, *member, member->meetings.value_or(0)));
    }
  }

  OpenWait nccl_wait(const Event& event, WaitKind kind, const Member& member, uint32_t number = 0) const {
    OpenWait open = wait_in(event, kind);
    open.wait.device = member.device;
    open.wait.member = member.id;
    open.wait.number = number;
    return open;
  }

  // A call blocks by itself, or at the end of its group, or leaves the program to poll for its outcome.
  void begin_nccl_wait(const Event& event, OpenWait open) {
    if (event.has(wire::kGrouped)) return grouped_waits_[event.thread].push_back(std::move(open));
    if (event.result == nccl_result::kInProgress) {
      waits_.begin_in_progress(event, std::move(open));
    } else if (!event.returned() || event.failed() || event.end > event.begin) {
      waits_.enter(event, std::move(open), false);
    }
  }

  void take_creation(const Event& event, Member* member) {
    const wire::Id parent_id = member != nullptr ? member->parent : event.payload<wire::CommunicatorCall>().parent;
    Member* parent = member_of(parent_id);
    const bool is_split = member == nullptr || member->origin == Origin::kSplit;
    if (member != nullptr) {
      member->thread = event.thread;
      if (event.result == 0 && !event.has(wire::kGrouped)) member->created_ns = trace_.time_ns(event.end);
      if (event.has(wire::kGrouped)) grouped_creations_[event.thread].push_back(member);
    }
    // Older traces do not say which communicator a split without a colour was of.
    if (member == nullptr && parent == nullptr && !process_.members.empty()) parent = &process_.members.front();
    if (is_split && parent != nullptr)
      begin_nccl_wait(event, nccl_wait(event, WaitKind::kSplit, *parent, parent->splits.value_or(0)));
    else if (member != nullptr)
      begin_nccl_wait(event, nccl_wait(event, WaitKind::kCreation, *member));
    if (member != nullptr && event.result == nccl_result::kInProgress) waits_.note_being_created(event.thread, *member);
  }

  static void leave_out(Member& member, const Event& event) {
    const auto& call = event.payload<wire::Collective>();
    if (call.sequence != 0 && !is_transfer(call.operation))
      member.collective_count = std::min(member.collective_count, call.sequence - 1);
  }

  void take_operation(const Event& event, Member& member) {
    if (event.has(wire::kReplayed)) member.used_in_graphs = true;
    if (event.payload<wire::Collective>().sequence == 0) return;
    if (cut_off_.contains(&member)) return leave_out(member, event);
    member.thread = event.thread;
    queue_.push_back({&event, &member, order_.index_of(*stream_of(event))});
    if (event.has(wire::kGrouped)) return grouped_[event.thread].push_back(queue_.size() - 1);
    issue(queue_.back(), event);
    begin_issuing(event, member);
  }

  // It holds its stream as a kernel does, until ranks that the trace does not list have sent their signals.
  void take_signal_wait(const Event& event, Member& member) {
    queue_.push_back({&event, &member, order_.index_of(*stream_of(event))});
    if (event.has(wire::kGrouped)) return grouped_[event.thread].push_back(queue_.size() - 1);
    issue(queue_.back(), event);
  }

  void issue(Queued& queued, const Event& call) {
    order_.take_turn(queued.stream, call.begin);
    queued.issued_by = &call;
    queued.after = order_.streams()[queued.stream].after;
    queued.enqueued = call.returned() && !call.failed();
  }

  void begin_issuing(const Event& call, const Member& member) {
    OpenWait open = nccl_wait(call, WaitKind::kNcclCall, member);
    open.issuing = &call;
    begin_nccl_wait(call, std::move(open));
  }

  void end_group(const Event& event) {
    const std::vector<size_t> operations = std::exchange(grouped_[event.thread], {});
    for (const size_t index : operations) issue(queue_[index], event);
    if (!operations.empty()) begin_issuing(event, *queue_[operations.front()].member);
    for (Member* member : std::exchange(grouped_creations_[event.thread], {})) {
      if (event.result == 0) member->created_ns = trace_.time_ns(event.end);
      if (event.result == nccl_result::kInProgress) waits_.note_being_created(event.thread, *member);
    }
    for (OpenWait& open : std::exchange(grouped_waits_[event.thread], {})) begin_nccl_wait(event, std::move(open));
  }

  void take_state_poll(const Event& event, Member& member) {
    if (event.result != 0) return waits_.note_still_in_progress(event);
    waits_.end_in_progress(member);
    if (member.created_ns == 0) member.created_ns = trace_.time_ns(event.begin);
  }

  void note_closing(Member& member, const Event& event) const {
    if (member.closed_ns == 0) member.closed_ns = trace_.time_ns(event.begin);
    if (is_abort(event)) member.state = MemberState::kAborted;
  }

  bool is_abort(const Event& event) const {
    const std::string& name = process_.call_names.at(event.api);
    return name == "ncclCommAbort" || name == "ncclCommRevoke";
  }

  void take_closing(const Event& event, Member& member) {
    note_closing(member, event);
    const auto is_pending = [&](const Queued& queued) {
      return queued.member == &member && !order_.finished.covers(queued.stream, queued.ticks());
    };
    const auto unclosed = std::span(queue_).subspan(first_operation_of(member));
    if (!is_abort(event)) return begin_teardown(event, member, unclosed);

    cut_off_.insert(&member);
    if (trace_.time_ns(event.begin) > fresh_start_ns_ &&
        (waits_.is_busy_with(member) || std::ranges::any_of(unclosed, is_pending))) {
      gave_up_ = &event;
      return;
    }
    for (Queued& queued : unclosed) queued.released |= is_pending(queued);
    waits_.end_in_progress(member);
    if (!event.returned()) waits_.enter(event, nccl_wait(event, WaitKind::kTeardown, member), false);
  }

  // No operation of a member comes before its creation, which spares a job of many short-lived ones a long search.
  size_t first_operation_of(const Member& member) const {
    const auto time_of = [&](const Queued& queued) { return trace_.time_ns(queued.event->begin); };
    constexpr size_t kMostSearched = 1 << 12;
    const size_t first = std::ranges::lower_bound(queue_, member.began_ns, {}, time_of) - queue_.begin();
    return std::max(first, queue_.size() - std::min(queue_.size(), kMostSearched));
  }

  void begin_teardown(const Event& event, const Member& member, std::span<const Queued> operations) {
    OpenWait open = nccl_wait(event, WaitKind::kTeardown, member);
    for (const Queued& queued : operations) {
      if (queued.member == &member && queued.enqueued) open.horizon.reach(queued.stream, queued.ticks() + 1);
    }
    begin_nccl_wait(event, std::move(open));
  }

  void record_operations() {
    count_runs_until(gave_up_ != nullptr ? gave_up_->begin : UINT64_MAX);
    // A call that was still blocked when the process gave up, or is still in progress, has put nothing on a stream.
    const std::set<const Event*> unissued = waits_.unfinished_issuers();
    for (Queued& queued : queue_) {
      if (!unissued.empty() && unissued.contains(queued.issued_by)) queued.enqueued = false;
      if (queued.event->kind != Kind::kCollective) continue;
      Operation operation = operation_of(trace_, *queued.event);
      if (!queued.enqueued) operation.progress = Progress::kCalled;
      if (!queued.released && order_.finished.covers(queued.stream, queued.ticks()))
        operation.progress = Progress::kFinished;
      Member& member = *queued.member;
      std::vector<Operation>& operations =
          is_transfer(operation.kind) ? member.transfers[{operation.kind, operation.root}] : member.collectives;
      // If a sequence number repeats, the earlier operation with that number never ran, and nor did those after it.
      while (!operations.empty() && operations.back().sequence >= operation.sequence) operations.pop_back();
      if (is_transfer(operation.kind) || operation.sequence <= member.collective_count) operations.push_back(operation);
    }
  }

  const Trace& trace_;
  Process& process_;
  StreamOrder order_;
  WaitTracker waits_{trace_, process_, order_.finished};
  std::vector<Queued> queue_;

  // These are by thread.
  std::unordered_map<int32_t, std::vector<size_t>> grouped_;
  std::unordered_map<int32_t, std::vector<Member*>> grouped_creations_;
  std::unordered_map<int32_t, std::vector<OpenWait>> grouped_waits_;

  std::unordered_set<const Member*> cut_off_;  // Aborted or revoked.
  int64_t fresh_start_ns_ = 0;
  const Event* gave_up_ = nullptr;  // The abort after which the process only wound down.

  std::unordered_map<uint64_t, uint64_t> run_ends_;  // By the begin of the launch, for kernels that CUPTI saw end.
  std::vector<std::pair<uint64_t, Horizon>> ran_;
  bool faulted_ = false;
};

}  // namespace

StreamOrder replay(const Trace& trace, size_t most_batches, Process& process) {
  return Replay(trace, process).run(most_batches);
}

}  // namespace gputrace
