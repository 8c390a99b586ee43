#include "analyzers/describe/ordinals.hpp"

namespace gputrace {
namespace {

// The framework checked for itself. Its complaint must be about devices, and its frames must hold the number.
std::optional<BadOrdinal> refused_by_framework(const Process& process, const Failure& exception) {
  const int count = process.device_count();
  if (!mentions(exception.message, {"device", "ordinal", "gpu", "cuda"})) return std::nullopt;
  if (count == 0) return BadOrdinal{0, describe(exception)};
  if (!mentions(exception.message,
                {"invalid", "out of range", "device_count", "not available", "only has", "num_gpus", "does not exist"}))
    return std::nullopt;
  for (const Frame& frame : python_frames(process.trace, exception.head.site.python)) {
    for (const wire::Value& value : exception.values) {
      const std::string_view name = field_text(value.name);
      if (value.frame != frame.id || value.kind == wire::ValueKind::kTensor ||
          !mentions(name, {"device", "gpu", "ordinal", "local_rank"}) || mentions(name, {"count", "num", "n_gpu"}))
        continue;
      for (size_t i = 0; i < std::min<size_t>(value.length, wire::kMaxDimensions); ++i) {
        if (value.numbers[i] >= count)
          return BadOrdinal{static_cast<int>(value.numbers[i]), fmt::format("{} ({} had {} = {})", describe(exception),
                                                                            frame.function, name, describe(value))};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<BadOrdinal> bad_ordinal(const OpenIncident& open) {
  const auto& [process, incident] = open;
  const wire::Initialisation* start = process.start();
  if (start == nullptr ||
      (start->result != 0 && start->result != cuda_result::kNoDevice && start->result != cuda_result::kInvalidDevice))
    return std::nullopt;
  if (incident.call == nullptr)
    return incident.exception != nullptr ? refused_by_framework(process, *incident.exception) : std::nullopt;

  const Event& call = *incident.call;
  const std::string evidence = fmt::format("{} returned {}", describe(process.trace, call), result_name(call));
  if (process.devices.empty() && !call.is_nccl()) return BadOrdinal{0, evidence};
  std::vector<int> named;
  if (call.has_ordinals()) named = {call.payload<wire::Ordinals>().ordinal, call.payload<wire::Ordinals>().peer};
  for (const Member& member : process.members) {
    if (call.kind == Kind::kCreateCommunicator && member.record.origin == wire::Origin::kInitAll)
      named.push_back(member.record.device);
  }
  for (const int ordinal : named) {
    if (ordinal < 0 || ordinal >= process.device_count()) return BadOrdinal{ordinal, evidence};
  }
  return std::nullopt;
}

}  // namespace gputrace
