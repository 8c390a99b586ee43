#include <algorithm>

#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace::rules::stray_context {
namespace {

// The first call by which the process itself got a context on that device. Before CUDA 12, cudaSetDevice made none.
const Call* first_touch(const Process& process, int ordinal) {
  const bool selecting_makes_context =
      !process.started || process.started->runtime_version == 0 || process.started->runtime_version >= 12000;
  const Call* selection = nullptr;
  const Call* context = nullptr;
  for (const Call& call : process.calls) {
    if (!call.succeeded() || call.inside_nccl) continue;
    const bool names_it = call.has_ordinals() && call.as<Call::Ordinals>().ordinal == ordinal;
    const bool selects = call.kind == CallKind::kSelectDevice && names_it;
    const bool allocates = call.kind == CallKind::kAllocate && call.as<Call::Block>().device == ordinal &&
                           is_owned_device_memory(call.as<Call::Block>().kind);
    const bool needs_context = (call.kind == CallKind::kCreateContext && names_it) || allocates ||
                               (call.kind == CallKind::kSynchronize && call.work_device == ordinal);
    if (selects && selection == nullptr) selection = &call;
    if (!needs_context && !(selects && selecting_makes_context)) continue;
    // The runtime makes its context from inside whichever call first needs it.
    if (selection != nullptr) return selection;
    if (call.site.python != 0 || call.kind != CallKind::kCreateContext) return &call;
    if (context == nullptr) context = &call;
  }
  return context;
}

bool shares_on_purpose(const Process& process) {
  const auto is_imported = [](Memory kind, Site site) { return kind == Memory::kImported && site.python != 0; };
  return std::ranges::any_of(process.calls, [&](const Call& call) {
    const bool imports = call.kind == CallKind::kAllocate && is_imported(call.as<Call::Block>().kind, call.site);
    return !call.inside_nccl && (call.kind == CallKind::kEnablePeer || imports);
  });
}

// A new thread starts on GPU 0, and a library's thread, such as the one of dcp.async_save, is not the user's to fix.
bool is_by_a_librarys_thread(const Process& process, const Call& call) {
  const std::vector<Frame> frames = process.stacks.python(call.site.python);
  return call.thread != process.pid && !frames.empty() && std::ranges::all_of(frames, is_installed, &Frame::file);
}

Findings check(const Analysis& analysis) {
  Findings found;
  std::map<std::string_view, const Process*> owners;
  for (const auto& process : analysis.job.processes) {
    for (const Member& member : process->members) {
      const Device* device = process->device(member.device);
      if (device != nullptr && member.error == 0 && member.size > 1) owners.emplace(device->uuid, process.get());
    }
  }
  for (const auto& process : analysis.job.processes) {
    if (process->members.empty()) continue;
    for (const Device& device : process->devices) {
      const auto owner = owners.find(device.uuid);
      const bool is_own = std::any_of(process->members.begin(), process->members.end(),
                                      [&](const Member& member) { return member.device == device.ordinal; });
      const Call* touch = owner != owners.end() && !is_own ? first_touch(*process, device.ordinal) : nullptr;
      if (touch == nullptr || shares_on_purpose(*process) || is_by_a_librarys_thread(*process, *touch)) continue;
      uint64_t bytes = 0;
      for (const Allocation& allocation : process->allocations) {
        if (allocation.device == device.ordinal && is_owned_device_memory(allocation.kind)) bytes += allocation.size;
      }
      found.push_back(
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
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "stray-context",
    .meaning =
        "A rank also holds a context, or memory, on another rank's GPU. With many ranks, that GPU fills first. Ranks "
        "that enable peer access or import memory do so on purpose, and are not reported.",
    .example = "Every rank makes a tensor on \"cuda\" before calling set_device, so all have a context on GPU 0.",
    .fix = "Select the device first, and pass map_location to torch.load.",
    .data = "ordinal, bytes",
    .depth = Depth::kObservation,
    .check = check};

}  // namespace gputrace::rules::stray_context
