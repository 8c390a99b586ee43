#include <algorithm>

#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

// The first call by which the process itself took hold of that device.
const Event* first_touch(const Process& process, int ordinal) {
  for (const Event* call : process.trace.calls) {
    const bool selects = (call->kind == Kind::kSelectDevice || call->kind == Kind::kCreateContext) &&
                         call->payload<wire::Ordinals>().ordinal == ordinal;
    const bool allocates = call->kind == Kind::kAllocate && call->payload<wire::Block>().device == ordinal &&
                           wire::is_owned_device_memory(call->payload<wire::Block>().kind);
    if (call->result != 0 || call->has(wire::kInsideNccl) || (!selects && !allocates)) continue;
    const auto frame = process.trace.find<wire::NativeFrame>(call->site.native);
    if (!frame || !base_name(library_path(process.trace, frame->library)).starts_with("libnccl")) return call;
  }
  return nullptr;
}

bool shares_on_purpose(const Process& process) {
  return std::any_of(process.trace.calls.begin(), process.trace.calls.end(), [](const Event* call) {
    const bool imports = call->kind == Kind::kAllocate &&
                         call->payload<wire::Block>().kind == wire::Memory::kImported && call->site.python != 0;
    return !call->has(wire::kInsideNccl) && (call->kind == Kind::kEnablePeer || imports);
  });
}

void check(Diagnosis& diagnosis) {
  std::map<std::string_view, const Process*> owners;
  for (const auto& process : diagnosis.job.processes) {
    for (const Member& member : process->members) {
      const wire::Device* device = process->device(member.record.device);
      if (device != nullptr && member.record.result == 0 && member.record.size > 1)
        owners.emplace(field_text(device->uuid), process.get());
    }
  }
  for (const auto& process : diagnosis.job.processes) {
    if (process->members.empty() || diagnosis.error_blaming(*process) != nullptr) continue;
    for (const wire::Device& device : process->devices) {
      const auto owner = owners.find(field_text(device.uuid));
      const bool is_own = std::any_of(process->members.begin(), process->members.end(),
                                      [&](const Member& member) { return member.record.device == device.ordinal; });
      const Event* touch = owner != owners.end() && !is_own ? first_touch(*process, device.ordinal) : nullptr;
      if (touch == nullptr || shares_on_purpose(*process)) continue;
      uint64_t bytes = 0;
      for (const wire::Allocation& allocation : process->trace.allocations) {
        if (allocation.device == device.ordinal && wire::is_owned_device_memory(allocation.kind))
          bytes += allocation.size;
      }
      diagnosis.report(
          {.severity = Severity::kWarning,
           .summary = fmt::format("it holds a context{} on {}, which is {}'s GPU",
                                  bytes != 0 ? " and " + byte_size(bytes) : "", gpu_name(*process, device.ordinal),
                                  name_of(*owner->second)),
           .evidence = {"each context takes several hundred MiB of that GPU's memory"},
           .fix = "select the rank's own GPU before any other CUDA call, and load checkpoints with map_location",
           .data = {{"ordinal", device.ordinal}, {"bytes", bytes}},
           .culprits = {{process.get(), device.ordinal}},
           .place = {process.get(), touch->site},
           .merge_key = ""});
      break;
    }
  }
}

}  // namespace

extern const Rule kStrayContext{
    .name = "stray-context",
    .meaning =
        "A rank also holds a context, or memory, on another rank's GPU. With many ranks, that GPU fills first. Ranks "
        "that enable peer access or import memory do so on purpose, and are not reported.",
    .example = "Every rank makes a tensor on \"cuda\" before calling set_device, so all have a context on GPU 0.",
    .fix = "Select the device first, and pass map_location to torch.load.",
    .data = "ordinal, bytes",
    .check = check};

}  // namespace gputrace
