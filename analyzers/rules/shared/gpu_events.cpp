#include "analyzers/rules/shared/gpu_events.hpp"

#include <algorithm>

namespace gputrace {
namespace {

bool is_about(const GpuHealth& health, const Device& device) {
  const std::string_view uuid = field_text(health.uuid), address = field_text(health.pci_bus_id);
  if (!uuid.empty() && !device.uuid.empty() && !device.partition) return uuid == device.uuid;
  return !address.empty() ? address == device.pci_bus_id : health.smi_index == device.smi_index;
}

std::string block_name(const Analysis& analysis, const Process& process, const Allocation& block) {
  return fmt::format("the block of {} made at {}", byte_size(block.size), analysis.where(process, block.site));
}

const Call* last_free_of(const Process& process, uint64_t address) {
  const auto found = std::find_if(process.calls.rbegin(), process.calls.rend(), [&](const Call& call) {
    const Call::Block& block = call.as<Call::Block>();
    return call.kind == CallKind::kFree && call.succeeded() && address - block.address < block.size;
  });
  return found != process.calls.rend() ? &*found : nullptr;
}

// The allocations that were live at that time, including those that the process freed while cleaning up afterwards.
std::vector<Allocation> blocks_at(const Process& process, int64_t time_ns) {
  std::vector<Allocation> blocks = process.allocations;
  std::map<uint64_t, Site> made_at;
  for (const Call& call : process.calls) {
    const Call::Block& block = call.as<Call::Block>();
    if (call.kind == CallKind::kAllocate) made_at[block.address] = call.site;
    if (call.kind == CallKind::kFree && block.size != 0 && call.latest_ns() >= time_ns)
      blocks.push_back({block.address, block.size, made_at[block.address], block.device, block.kind});
  }
  return blocks;
}

std::string place_of_address(const Analysis& analysis, const Failing& failing, uint64_t address) {
  constexpr uint64_t kNullPages = 1 << 20, kNear = uint64_t{1} << 30;
  const Process& process = failing.process;
  if (address < kNullPages) return "through a null pointer";
  const std::vector<Allocation> blocks = blocks_at(process, failing.incident.call->begin_ns);
  const Allocation *below = nullptr, *above = nullptr;
  for (const Allocation& block : blocks) {
    if (address - block.address < block.size)
      return fmt::format("inside {}, on {}", block_name(analysis, process, block),
                         is_owned_device_memory(block.kind) ? gpu_name(process, block.device) : "the host");
    if (block.address < address && (below == nullptr || block.address > below->address)) below = &block;
    if (block.address > address && (above == nullptr || block.address < above->address)) above = &block;
  }
  if (const Call* free = last_free_of(process, address))
    return fmt::format("inside a block that was freed at {}", analysis.where(process, free->site));
  const uint64_t past = below != nullptr ? address - below->address - below->size : UINT64_MAX;
  const uint64_t before = above != nullptr ? above->address - address : UINT64_MAX;
  if (std::min(past, before) > kNear) return "far from every block that the process holds";
  if (before < past) return fmt::format("{} before {}", byte_size(before), block_name(analysis, process, *above));
  return fmt::format("{} past {}", past == 0 ? "just" : byte_size(past), block_name(analysis, process, *below));
}

// On a shared GPU, or in the log of a job that has just ended, an Xid may be another program's.
bool may_be_own(const Job& job, const Process& process, const KernelEvent& event) {
  return event.pid == process.pid || std::ranges::none_of(job.processes, [&](const auto& other) {
           return other->host == process.host && other->pid == event.pid;
         });
}

}  // namespace

std::vector<KernelEvent> events_on(const Job& job, const Process& process, const Device& device, int64_t until_ns) {
  const HostEvidence& host = job.host_of(process);
  const HealthChange health = health_of(job, process, device, until_ns);
  const bool is_lost = health.after != nullptr && health.after->is_lost != 0;
  std::vector<KernelEvent> events;
  for (const KernelEvent& event : host.events) {
    // NVML cannot give the address of a GPU that it has lost.
    const bool is_here = event.pci_bus_id[0] != '\0' ? field_text(event.pci_bus_id) == device.pci_bus_id : is_lost;
    if (!is_here || event.kind == KernelEvent::Kind::kMemoryKill || event.time_ns < process.started_ns ||
        event.time_ns > until_ns)
      continue;
    const auto twin = std::ranges::find_if(events, [&](const KernelEvent& known) {
      return known.code == event.code && (known.pid == event.pid || known.pid == 0 || event.pid == 0) &&
             event.time_ns - known.time_ns < kReportingDelay;
    });
    if (twin == events.end())
      events.push_back(event);
    else if (event.is_from_log > twin->is_from_log)
      *twin = event;
  }
  return events;
}

HealthChange health_of(const Job& job, const Process& process, const Device& device, int64_t until_ns) {
  HealthChange change;
  for (const GpuHealth& health : job.host_of(process).health) {
    if (!is_about(health, device) || health.time_ns > until_ns) continue;
    // The baseline is the last reading from before the process started, or else the first reading.
    if (change.after != nullptr && (change.before == nullptr || change.after->time_ns < process.started_ns))
      change.before = change.after;
    change.after = &health;
  }
  return change;
}

std::string describe(const KernelEvent& event) {
  const std::string_view what = meaning_of(event).what;
  if (event.kind == KernelEvent::Kind::kFellOffBus) return fmt::format("that {}", what);
  return fmt::format("{} {} ({})", event.kind == KernelEvent::Kind::kSwitchXid ? "SXid" : "Xid", event.code, what);
}

void add_circumstances_of_fault(const Analysis& analysis, const Failing& failing, Finding& finding) {
  const Process& process = failing.process;
  const Call& call = *failing.incident.call;
  const Device* device = process.device(call.work_device);
  std::vector<int> codes;
  bool is_confirmed = false;
  for (const KernelEvent& event : device != nullptr
                                      ? events_on(analysis.job, process, *device, call.latest_ns() + kReportingDelay)
                                      : std::vector<KernelEvent>()) {
    const XidKind kind = meaning_of(event).kind;
    if ((kind != XidKind::kApplication && kind != XidKind::kUnclear) || std::ranges::count(codes, event.code) != 0 ||
        !may_be_own(analysis.job, process, event))
      continue;
    codes.push_back(event.code);
    is_confirmed |= kind == XidKind::kApplication;
    finding.evidence.push_back(fmt::format("the driver reported {} on that GPU, which {}", describe(event),
                                           kind == XidKind::kApplication
                                               ? "points to the program and not to the hardware"
                                               : "the driver or the GPU can cause too"));
    if (kind == XidKind::kUnclear) finding.confidence = Confidence::kProbable;
    if (event.access == KernelEvent::Access::kNone) continue;
    finding.evidence.push_back(fmt::format("the kernel {} {:#x}, {}",
                                           event.access == KernelEvent::Access::kRead ? "read" : "wrote", event.address,
                                           place_of_address(analysis, failing, event.address)));
    finding.data.emplace_back("fault_address", fmt::format("{:#x}", event.address));
  }
  finding.data.emplace_back("xids", codes);

  // A GPU that fails gives these two errors as well.
  const bool may_be_hardware = call.result == cuda_result::kContained || call.result == cuda_result::kLaunchFailure;
  if (may_be_hardware && !is_confirmed) {
    finding.confidence = Confidence::kProbable;
    finding.evidence.push_back(
        fmt::format("a failing GPU gives this error too, but nothing that was seen of {} points to one", process.host));
    finding.fix += "; if it comes back on this GPU alone, look for Xids in `dmesg` there";
    if (call.result == cuda_result::kContained) finding.category = Category::kUnknown;
  }
  if (process.host_evidence.has(kRunsMps) && call.result != cuda_result::kAssert) {
    finding.confidence = Confidence::kProbable;
    finding.category = Category::kUnknown;
    finding.evidence.emplace_back("the host runs MPS, under which any client's fault ends all clients of that GPU");
  }
}

}  // namespace gputrace
