#include "analyzers/model/process.hpp"

#include <algorithm>

namespace gputrace {
namespace {

template <class Item>
const Item& item_or_empty(const std::map<uint32_t, Item>& items, uint32_t id) {
  static const Item empty;
  const auto found = items.find(id);
  return found != items.end() ? found->second : empty;
}

}  // namespace

std::string Process::id() const {
  if (pid == 0 && rank) return "rank:" + std::to_string(*rank);
  return (host == kUnnamedHost ? "unknown" : host) + ':' + std::to_string(pid);
}

const Device* Process::device(int ordinal) const {
  if (!provenance.is_traced) return devices.empty() ? nullptr : &devices.front();
  return ordinal >= 0 && ordinal < static_cast<int>(devices.size()) ? &devices[ordinal] : nullptr;
}

int Process::device_count() const {
  const int described = static_cast<int>(devices.size());
  return started && described == kMostDevices ? std::max(described, started->device_count) : described;
}

std::optional<std::string_view> Process::variable(std::string_view name) const {
  const auto found = variables.find(name);
  return found != variables.end() ? std::optional<std::string_view>(found->second) : std::nullopt;
}

const CudaStart* Process::start() const {
  if (started) return &*started;
  return failed_start ? &*failed_start : nullptr;
}

const Member* Process::member(uint32_t id) const {
  const auto found = std::ranges::lower_bound(members, id, {}, &Member::id);
  return found != members.end() && found->id == id ? &*found : nullptr;
}

const Kernel& Process::kernel(uint32_t id) const { return item_or_empty(kernels, id); }

const Module& Process::module_of(const Call& call) const {
  const Call::Launch& launch = call.as<Call::Launch>();
  return item_or_empty(modules, launch.module != 0 ? launch.module : kernel(launch.kernel).module);
}

std::string_view Process::name_of(const Call& call) const {
  const auto found = call_names.find(call.name);
  return found != call_names.end() ? std::string_view(found->second) : "unknown call";
}

int64_t Process::last_progress_ns() const {
  int64_t latest = 0;
  for (const auto& [thread, time_ns] : progress_ns) latest = std::max(latest, time_ns);
  return latest;
}

const Call* Process::last_call() const {
  const Call* last = nullptr;
  for (auto call = calls.rbegin(); call != calls.rend(); ++call) {
    if (call->kind == CallKind::kPoll || call->inside_nccl || !call->site.is_known()) continue;
    if (call->site.python != 0) return &*call;
    if (last == nullptr) last = &*call;
  }
  return last;
}

const Incident* Process::own_failure() const {
  const auto found = std::ranges::find_if(incidents, [](const Incident& incident) {
    return incident.kind == Incident::Kind::kOwn && incident.severity == Severity::kError && !incident.survived;
  });
  return found != incidents.end() ? &*found : nullptr;
}

const Incident* Process::incident_of(Incident::Kind kind) const {
  const auto found = std::ranges::find(incidents, kind, &Incident::kind);
  return found != incidents.end() ? &*found : nullptr;
}

}  // namespace gputrace
