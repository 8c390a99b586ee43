#include "tracer/writer/host_notes.hpp"

#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

// Overwrites the record with that id, or else defines one.
template <class Record, class Value>
void store(TraceWriter& writer, wire::Id& id, const Value& value) {
  if (auto* record = writer.find<Record>(id))
    record->value = value;
  else
    id = writer.try_define(Record{{}, value});
}

bool is_same_link(const Link& one, const Link& other) {
  return field_text(one.name) == field_text(other.name) && std::ranges::equal(one.address, other.address);
}

bool is_same_event(const KernelEvent& one, const KernelEvent& other) {
  return one.kind == other.kind && one.code == other.code && one.pid == other.pid &&
         one.is_from_log == other.is_from_log && field_text(one.pci_bus_id) == field_text(other.pci_bus_id) &&
         std::abs(one.time_ns - other.time_ns) < 1'000'000'000;
}

}  // namespace

// An OOM kill is dated by the samples before and after it, so those are kept. A sample that shows no change is replaced
// by the next.
bool HostNotes::note(TraceWriter& writer, const HostSample& sample) {
  const auto slot = [&](size_t number) -> wire::Id& {
    return samples_[number == 0 ? 0 : 1 + (number - 1) % (kMostSamples - 1)];
  };
  const auto* last = sample_count_ != 0 ? writer.find<wire::HostSample>(slot(sample_count_ - 1)) : nullptr;
  const bool has_kill =
      last != nullptr && (sample.cgroup_kills > last->value.cgroup_kills || sample.host_kills > last->value.host_kills);
  const bool is_own_kill = has_kill && (sample.cgroup == 0 || sample.cgroup_kills > last->value.cgroup_kills);
  if (has_kill || !last_sample_is_spare_) ++sample_count_;
  last_sample_is_spare_ = last != nullptr && !has_kill && sample.child_pid == 0;
  store<wire::HostSample>(writer, slot(sample_count_ - 1), sample);
  return is_own_kill;
}

bool HostNotes::note(TraceWriter& writer, std::span<const Link> links) {
  bool has_news = false;
  for (Link link : links) {
    wire::Id* id = std::ranges::find_if(links_, [&](wire::Id known) {
      const auto* record = writer.find<wire::Link>(known);
      return record == nullptr || is_same_link(record->value, link);
    });
    if (id == std::end(links_)) continue;
    const auto* earlier = writer.find<wire::Link>(*id);
    link.seen_ns = clock_ns(CLOCK_REALTIME);
    link.was_up = earlier != nullptr ? earlier->value.was_up : link.is_up;
    link.times_downed_before = earlier != nullptr ? earlier->value.times_downed_before : link.times_downed;
    has_news |= link.is_up < link.was_up || link.times_downed > link.times_downed_before;
    store<wire::Link>(writer, *id, link);
  }
  return has_news;
}

bool HostNotes::note(TraceWriter& writer, GpuHealth health) {
  if (health.smi_index < 0 || health.smi_index >= wire::kMaxDevices) return false;
  const auto* record = writer.find<wire::GpuHealth>(first_health_[health.smi_index]);
  health.is_first_look = record == nullptr;
  if (record == nullptr) {
    store<wire::GpuHealth>(writer, first_health_[health.smi_index], health);
    return false;
  }
  // A lost GPU no longer says who it is.
  const GpuHealth& first = record->value;
  if (health.uuid[0] == '\0') set_field(health.uuid, field_text(first.uuid));
  if (health.pci_bus_id[0] == '\0') set_field(health.pci_bus_id, field_text(first.pci_bus_id));
  store<wire::GpuHealth>(writer, latest_health_[health.smi_index], health);
  return health.is_lost > first.is_lost || health.recovery > std::max(first.recovery, Recovery::kNone) ||
         health.uncorrected_errors > std::max<int64_t>(first.uncorrected_errors, 0);
}

bool HostNotes::note(TraceWriter& writer, const GpuClocks& clocks) {
  if (clocks.smi_index < 0 || clocks.smi_index >= wire::kMaxDevices) return false;
  store<wire::GpuClocks>(writer, clocks_[clocks.smi_index], clocks);
  return true;
}

// The first few stay, since a cause comes before the storm that follows it.
bool HostNotes::note(TraceWriter& writer, const KernelEvent& event) {
  const auto is_known = [&](wire::Id id) {
    const auto* record = writer.find<wire::KernelEvent>(id);
    return record != nullptr && is_same_event(record->value, event);
  };
  if (std::ranges::any_of(events_, is_known)) return false;
  constexpr size_t kLasting = kMostEvents / 4;
  const size_t number = event_count_++;
  store<wire::KernelEvent>(
      writer, events_[number < kLasting ? number : kLasting + (number - kLasting) % (kMostEvents - kLasting)], event);
  return true;
}

}  // namespace gputrace
