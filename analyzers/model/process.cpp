#include "analyzers/model/process.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>

#include "analyzers/model/stream_order.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

// Ranks, sizes and indices beyond the limit count as unknown.
void forget_if_absurd(int32_t& number) {
  if (number < -1 || number > limits::kRanks) number = -1;
}

void read_devices(Process& process) {
  for (const auto& start : process.trace.all<wire::Initialisation>()) {
    auto& slot = start.result == 0 ? process.started : process.failed_start;
    if (!slot) slot = start;
  }
  std::map<int, wire::Device> physical;
  for (auto& device : process.trace.all<wire::Device>()) {
    forget_if_absurd(device.smi_index);
    if (device.ordinal == static_cast<int>(process.devices.size()) && device.ordinal < wire::kMaxDevices)
      process.devices.push_back(device);
    if (device.smi_index >= 0 && physical.size() < limits::kPhysicalGpus) physical[device.smi_index] = device;
  }
  for (const auto& [index, device] : physical) process.physical.push_back(device);
}

int device_worked_on(const Event& event) {
  if (event.result != 0) return wire::kNoDevice;
  if (event.kind == Kind::kAllocate && wire::is_owned_device_memory(event.payload<wire::Block>().kind))
    return event.payload<wire::Block>().device;
  const auto stream = stream_of(event);
  const bool is_work = event.kind == Kind::kLaunch || event.kind == Kind::kGraphLaunch || event.kind == Kind::kCopy ||
                       event.kind == Kind::kFill;
  return is_work && stream ? std::get<0>(*stream) : wire::kNoDevice;
}

void read_state(Process& process) {
  const Trace& trace = process.trace;
  process.last_seen_ns = trace.header.clock.last_seen_ns;
  for (const auto* events : {&trace.calls, &trace.collectives}) {
    if (!events->empty())
      process.last_seen_ns =
          std::max(process.last_seen_ns, trace.time_ns(std::max(events->back()->begin, events->back()->end)));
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
}

void keep_newest(std::vector<Operation>& operations, size_t most) {
  if (operations.size() > most) operations.erase(operations.begin(), operations.end() - static_cast<ptrdiff_t>(most));
  operations.shrink_to_fit();
}

}  // namespace

const Operation* Member::collective(uint64_t sequence) const {
  const auto found = std::partition_point(collectives.begin(), collectives.end(),
                                          [&](const Operation& operation) { return operation.sequence < sequence; });
  return found != collectives.end() && found->sequence == sequence ? &*found : nullptr;
}

wire::Site Incident::site() const {
  wire::Site site = thrown != nullptr ? thrown->head.site : call != nullptr ? call->site : wire::Site{};
  if (exception != nullptr && exception->head.site.python != 0) site.python = exception->head.site.python;
  return site;
}

std::string_view Incident::message() const {
  return exception != nullptr ? exception->message : thrown != nullptr ? thrown->message : std::string_view();
}

Process::Process(Trace source, size_t most_calls, size_t most_operations) : trace(std::move(source)) {
  id = fmt::format("{}:{}", host(), identity().pid);
  forget_if_absurd(trace.header.identity.rank);
  forget_if_absurd(trace.header.identity.world_size);
  if (identity().rank >= 0) rank = identity().rank;
  read_devices(*this);
  read_state(*this);
  for (const Event* event : trace.calls) {
    if (const int ordinal = device_worked_on(*event); ordinal >= 0 && ordinal < wire::kMaxDevices)
      used_devices |= 1ULL << ordinal;
  }
  for (const auto& record : trace.all<wire::Communicator>()) {
    members.push_back({record, record.id});
    forget_if_absurd(members.back().record.rank);
    forget_if_absurd(members.back().record.size);
    collective_count += record.collectives;
  }
  lost_operations = trace.header.rings[wire::kCollectiveRing].overwritten_records != 0 || trace.missing_bytes != 0 ||
                    trace.damaged || trace.header.dropped[wire::kDropEvent] != 0;
  read_operations(*this);
  for (Member& member : members) {
    keep_newest(member.collectives, most_operations);
    for (auto& [channel, operations] : member.transfers) keep_newest(operations, most_operations);
  }
  // The operations now stand for the NCCL events, so dropping those loses nothing.
  const wire::Ring collective_ring = trace.header.rings[wire::kCollectiveRing];
  trace.keep_latest(most_calls, 16);
  trace.header.rings[wire::kCollectiveRing] = collective_ring;
}

int Process::device_count() const {
  const int described = static_cast<int>(devices.size());
  return started && described == wire::kMaxDevices ? std::max(described, started->device_count) : described;
}

const wire::Device* Process::device(int ordinal) const {
  return ordinal >= 0 && ordinal < static_cast<int>(devices.size()) ? &devices[ordinal] : nullptr;
}

std::optional<std::string_view> Process::variable(std::string_view name) const {
  std::optional<std::string_view> latest;
  for (const auto& entry : trace.all<wire::Variable>()) {
    if (std::string_view value = entry.tail; take_until(value, '=') == name) latest = value;
  }
  return latest;
}

bool Process::is_finished(const Event& launch) const {
  const auto stream = stream_of(launch);
  const auto known = stream ? finished_until.find(*stream) : finished_until.end();
  return known != finished_until.end() && known->second > launch.begin;
}

}  // namespace gputrace
