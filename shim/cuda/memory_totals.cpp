#include "shim/cuda/memory_totals.hpp"

#include "shim/recording/steps.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr uint32_t kMostTotals = 2048;

struct Totals {
  wire::DeviceMemory* devices[wire::kMaxDevices];
  WordMap<wire::MemoryTotal*, size_t{4} * kMostTotals> by_place;
  uint32_t count;
};
PER_TRACE(Totals, totals);

// A call site gets its total at its first allocation or never, so a free never subtracts bytes that were not added.
wire::MemoryTotal* total_of(const wire::Allocation& allocation, Change change) {
  const wire::Site site = allocation.site;
  const uint64_t key = mix(mix(site.native, site.python), allocation.device + 1);
  if (wire::MemoryTotal* known = totals.by_place.find(key)) return known;
  const uint64_t room =
      std::min<uint64_t>(kMostTotals, session.writer.definition_capacity() / 32 / sizeof(wire::MemoryTotal));
  if (change == Change::kFreed || totals.count >= room || wire::is_late(site.native) || wire::is_late(site.python))
    return nullptr;
  ++totals.count;
  auto* made =
      session.writer.find<wire::MemoryTotal>(session.writer.try_define(wire::MemoryTotal{{}, site, allocation.device}));
  return totals.by_place.set(key, made) ? made : nullptr;
}

void join_spans_in_pairs(wire::DeviceMemory& memory) {
  for (size_t index = 0; 2 * index < memory.span_count; ++index) {
    const auto first = memory.spans[2 * index];
    const auto second = memory.spans[std::min<size_t>(2 * index + 1, memory.span_count - 1)];
    memory.spans[index] = {std::max(first.most, second.most), second.last};
  }
  memory.span_count = (memory.span_count + 1) / 2;
  memory.span_steps *= 2;
}

void extend_spans(wire::DeviceMemory& memory, const StepPosition& position) {
  if (memory.era != position.era || memory.span_steps == 0) {
    memory.era = position.era;
    memory.peak_step = memory.span_count = 0;
    memory.span_steps = 1;
  }
  while (position.step / memory.span_steps >= wire::kMemorySpans) join_spans_in_pairs(memory);
  while (memory.span_count <= position.step / memory.span_steps)
    memory.spans[memory.span_count++] = {memory.bytes, memory.bytes};
}

}  // namespace

void count_allocation(const wire::Allocation& allocation, Change change) {
  if (!is_owned_device_memory(allocation.kind) || allocation.device < 0 || allocation.device >= wire::kMaxDevices)
    return;
  wire::DeviceMemory*& memory = totals.devices[allocation.device];
  if (memory == nullptr && change == Change::kMade && recording())
    memory =
        session.writer.find<wire::DeviceMemory>(session.writer.try_define(wire::DeviceMemory{{}, allocation.device}));
  if (memory == nullptr) return;
  const StepPosition position = position_of(present_step());
  const auto apply = [&](uint64_t& sum, uint64_t amount) {
    sum = change == Change::kMade ? sum + amount : sum - std::min(sum, amount);
  };

  if (wire::MemoryTotal* total = total_of(allocation, change)) {
    if (std::exchange(total->peak_count, memory->peak_count) != memory->peak_count) total->at_peak = total->bytes;
    if (position.is_warm && std::exchange(total->settled_era, position.era) != position.era)
      total->settled = total->bytes;
    apply(total->bytes, allocation.size);
    apply(total->blocks, 1);
  }
  extend_spans(*memory, position);
  apply(memory->bytes, allocation.size);
  auto& span = memory->spans[memory->span_count - 1];
  span = {std::max(span.most, memory->bytes), memory->bytes};
  if (memory->bytes <= memory->peak) return;
  memory->peak = memory->bytes;
  memory->peak_step = position.step;
  ++memory->peak_count;
}

}  // namespace gputrace::shim
