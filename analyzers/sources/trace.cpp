#include "analyzers/sources/trace.hpp"

#include <algorithm>
#include <csignal>

#include "analyzers/sources/history.hpp"
#include "analyzers/sources/host.hpp"
#include "analyzers/sources/profile.hpp"
#include "analyzers/sources/replay.hpp"
#include "analyzers/sources/snapshot.hpp"
#include "analyzers/sources/trace_limits.hpp"
#include "analyzers/sources/trace_view.hpp"
#include "tracer/format/agreement.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

using wire::Kind;

constexpr size_t kNcclCallsKept = 16;
constexpr size_t kLongestMask = 16 << 10;

std::optional<std::string> text_if_set(const Trace& trace, wire::Id id) {
  return id != 0 ? std::optional<std::string>(slice(trace.text(id), 0, kLongestMask)) : std::nullopt;
}

void read_state(const Trace& trace, Process& process) {
  for (const auto* events : {&trace.calls, &trace.collectives}) {
    if (events->empty()) continue;
    const Event& last = *events->back();
    process.last_seen_ns = std::max(process.last_seen_ns, trace.time_ns(std::max(last.begin, last.end)));
  }
  if (trace.header.ending == wire::Ending::kExited) {
    process.state = State::kExited;
    process.exit_code = trace.header.exit_code;
  } else if (trace.liveness == Liveness::kEnded) {
    process.state = State::kKilled;
    if (trace.header.ending == wire::Ending::kAborted) process.signal = SIGABRT;
  } else if (trace.liveness == Liveness::kAlive) {
    process.state = State::kRunning;
  }
  if (trace.header.ending != wire::Ending::kNone) process.ended_ns = process.last_seen_ns;
  process.is_wrapper = trace.has(wire::kIsWrapper);
  process.called_gpu = trace.has(wire::kUsedGpu);
  process.forked_after_start = trace.has(wire::kForkedAfterInit);

  static_assert(static_cast<int>(ChildEvent::Kind::kEndedForStall) ==
                static_cast<int>(wire::ChildAction::kEndedForStall));
  for (const auto& event : trace.all<wire::ChildEvent>()) {
    process.child_events.push_back(
        {static_cast<ChildEvent::Kind>(event.action), event.pid, event.signal, trace.time_ns(event.ticks)});
  }
  std::ranges::stable_sort(process.child_events, {}, &ChildEvent::time_ns);
}

void read_start(const Trace& trace, Process& process) {
  for (const auto& start : trace.all<wire::Initialisation>()) {
    auto& slot = start.result == 0 ? process.started : process.failed_start;
    if (slot) continue;
    slot = {trace.time_ns(start.ticks),
            site_of(start.site),
            start.result,
            start.device_count,
            start.driver_version,
            start.runtime_version,
            text_if_set(trace, start.mask),
            text_if_set(trace, start.order),
            text_if_set(trace, start.driver_release).value_or(""),
            start.inventory_complete != 0};
  }
  for (const auto& missing : trace.all<wire::MissingImport>()) {
    const auto importer = trace.find<wire::Library>(missing.library);
    process.missing_imports.push_back({std::string(slice(missing.tail, 0, limits::kFrameText)),
                                       std::string(importer ? slice(importer->tail, 0, PATH_MAX) : "a library"),
                                       site_of(missing.site), missing.was_called != 0});
  }
  constexpr size_t kMostChanges = 4096;
  const auto changes = trace.all<wire::MaskChange>();
  for (const auto& change : std::span(changes).last(std::min(changes.size(), kMostChanges))) {
    process.mask_changes.push_back({trace.time_ns(change.ticks), site_of(change.site),
                                    text_if_set(trace, change.name).value_or(""), text_if_set(trace, change.value),
                                    change.next_use_ticks != 0, static_cast<int>(change.children_started)});
  }
}

void read_devices(const Trace& trace, Process& process) {
  std::map<int, Device> physical;
  for (const auto& record : trace.all<wire::Device>()) {
    const Device device = device_of(record);
    if (device.ordinal == static_cast<int>(process.devices.size()) && device.ordinal < kMostDevices)
      process.devices.push_back(device);
    if (device.smi_index >= 0 && physical.size() < limits::kPhysicalGpus) physical[device.smi_index] = device;
  }
  for (auto& [index, device] : physical) process.physical.push_back(std::move(device));
}

void read_memory(const Trace& trace, Process& process) {
  process.allocations.reserve(trace.allocations.size());
  for (const wire::Allocation& allocation : trace.allocations) {
    process.allocations.push_back(
        {allocation.address, allocation.size, site_of(allocation.site), allocation.device, allocation.kind});
  }
  for (const auto& state : trace.all<wire::MemoryState>()) {
    process.memory_states.push_back({trace.time_ns(state.ticks), state.ordinal, state.used_bytes, state.own_bytes});
    for (const auto& holder : state.items<wire::MemoryHolder>())
      process.memory_states.back().holders.push_back({holder.bytes, holder.pid});
  }
}

int device_worked_on(const Event& event) {
  if (event.result != 0) return kNoDevice;
  if (event.kind == Kind::kAllocate && is_owned_device_memory(event.payload<wire::Block>().kind))
    return event.payload<wire::Block>().device;
  const bool is_work = event.kind == Kind::kLaunch || event.kind == Kind::kGraphLaunch || event.kind == Kind::kCopy ||
                       event.kind == Kind::kFill;
  return is_work && stream_of(event) ? device_concerned(event) : kNoDevice;
}

void count_work(const Trace& trace, Process& process) {
  process.launch_count = trace.launches;
  for (const Event* event : trace.calls) {
    if (const int ordinal = device_worked_on(*event); ordinal >= 0 && ordinal < kMostDevices)
      process.used_devices |= 1ULL << ordinal;
    if (event->kind == Kind::kGraphLaunch) ++process.graph_launch_count;
    if (event->kind != Kind::kLaunch || event->has(wire::kCaptured)) continue;
    if (const auto kernel = process.kernels.find(event->payload<wire::Launch>().kernel);
        kernel != process.kernels.end())
      ++kernel->second.launches;
  }
}

Member member_of(const Trace& trace, const Defined<wire::Communicator>& record) {
  static_assert(static_cast<int>(Origin::kUnseen) == static_cast<int>(wire::Origin::kUnseen));
  static_assert(static_cast<int>(MemberState::kAborted) == static_cast<int>(wire::CommunicatorState::kAborted));
  const auto known = [](int32_t number) { return number < -1 || number > limits::kRanks ? -1 : number; };
  Member member{.id = record.id,
                .identity = record.identity,
                .alias = record.alias,
                .parent = record.parent,
                .rank = known(record.rank),
                .size = known(record.size),
                .key = record.key,
                .device = record.device,
                .origin = static_cast<Origin>(record.origin),
                .state = static_cast<MemberState>(std::min(record.state, wire::CommunicatorState::kAborted)),
                .error = record.result,
                .site = site_of(record.site),
                .began_ns = trace.time_ns(record.ticks),
                .collective_count = record.collectives,
                .transfer_count = record.transfers};
  for (size_t index = 0; index < wire::kCheckpoints && wire::checkpoint_sequence(index) <= record.collectives; ++index)
    member.checkpoints.emplace_back(wire::checkpoint_sequence(index), record.checkpoints[index]);
  if (const auto counts = record.items<wire::CommunicatorCounts>(); !counts.empty()) {
    member.splits = counts.front().splits;
    member.meetings = counts.front().meetings;
    if (counts.front().revoked != 0) member.state = MemberState::kAborted;
  }
  return member;
}

void keep_newest(std::vector<Operation>& operations, size_t most) {
  if (operations.size() > most) operations.erase(operations.begin(), operations.end() - static_cast<ptrdiff_t>(most));
  operations.shrink_to_fit();
}

// What a process waits for, or what made it fail, is among the work that was not seen to finish. If even the oldest
// launch that is known is such work, then earlier calls may matter.
bool starts_amid_unfinished_work(const Trace& trace, const StreamOrder& order, const Process& process) {
  const bool is_at_work =
      process.state == State::kRunning && process.exceptions.empty() &&
      std::ranges::none_of(process.waits, [&](const Wait& wait) { return trace.read_ns - wait.since_ns >= kSecond; });
  if (trace.complete_since == 0 || process.succeeded() || is_at_work) return false;
  const auto oldest = std::ranges::find_if(trace.calls, [&](const Event* call) {
    const bool is_launch = call->kind == Kind::kLaunch || call->kind == Kind::kGraphLaunch;
    return is_launch && call->begin >= trace.complete_since && call->result == 0 && !call->has(wire::kCaptured);
  });
  return oldest == trace.calls.end() || !order.is_finished(**oldest);
}

void read_calls(const TraceView& view, const StreamOrder& order, std::vector<Call>& calls) {
  const Trace& trace = view.trace;
  std::vector<const Event*> events;
  std::ranges::merge(trace.calls, trace.collectives, std::back_inserter(events), {}, &Event::begin, &Event::begin);
  calls.reserve(events.size());
  for (const Event* event : events) {
    calls.push_back(view.call_of(*event));
    calls.back().finished = order.is_finished(*event);
  }
}

}  // namespace

ImportBudget ImportBudget::for_one_of(size_t processes) {
  return {std::max<size_t>(1'000'000 / processes, 64), std::max<size_t>(8'400'000 / processes, 256),
          std::clamp<size_t>(250'000 / processes, 64, 2048), std::clamp<size_t>(250'000 / processes, 24, 2048)};
}

std::unique_ptr<Process> import_trace(Trace trace, const ImportBudget& budget) {
  TraceView view(trace);
  Process& process = view.process;
  read_state(trace, process);
  read_start(trace, process);
  read_devices(trace, process);
  read_memory(trace, process);
  count_work(trace, process);
  import_history(trace, process);
  import_profile(trace, budget.sites, process);
  process.host_evidence = import_host(trace);
  for (const Failure& failure : trace.failures) {
    const bool is_nccls = failure.head.kind == wire::FailureKind::kNcclMessage ||
                          failure.head.kind == wire::FailureKind::kStaleNcclMessage;
    (is_nccls ? process.nccl_messages : process.exceptions).push_back(exception_of(trace, failure));
  }
  for (const auto& record : trace.all<wire::Communicator>()) {
    process.members.push_back(member_of(trace, record));
    process.collective_count += record.collectives;
  }
  const StreamOrder order = replay(trace, budget.batches, process);
  process.provenance.wants_earlier_calls = starts_amid_unfinished_work(trace, order, process);
  for (Member& member : process.members) {
    keep_newest(member.collectives, budget.operations);
    for (auto& [channel, operations] : member.transfers) keep_newest(operations, budget.operations);
  }

  // The operations now stand for the NCCL events, so dropping those loses nothing.
  const wire::Ring collective_ring = trace.header.rings[wire::kCollectiveRing];
  trace.keep_latest(budget.calls, kNcclCallsKept);
  trace.header.rings[wire::kCollectiveRing] = collective_ring;
  read_calls(view, order, process.calls);
  import_graphs(trace, process);
  read_limits(trace, process);
  import_snapshot(trace, process);
  process.stacks.shrink_to_fit();
  return std::make_unique<Process>(std::move(process));
}

}  // namespace gputrace
