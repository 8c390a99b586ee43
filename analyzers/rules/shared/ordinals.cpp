#include "analyzers/rules/shared/ordinals.hpp"

namespace gputrace {
namespace {

// For an ordinal that the framework rejected without calling CUDA. The message must be about devices, and a variable in
// the traceback must hold the ordinal.
std::optional<BadOrdinal> refused_by_framework(const Process& process, const Exception& exception) {
  const int count = process.device_count();
  if (!exception.means(Meaning::kAboutDevices)) return std::nullopt;
  if (count == 0) return BadOrdinal{0, describe(exception)};
  if (!exception.means(Meaning::kDoesNotExist)) return std::nullopt;
  for (const Frame& frame : process.stacks.python(exception.site.python)) {
    for (const Value& value : exception.values) {
      const std::string_view name = value.name;
      if (value.frame != frame.id || value.kind == Value::Kind::kTensor ||
          !mentions(name, {"device", "gpu", "ordinal", "local_rank"}) || mentions(name, {"count", "num", "n_gpu"}))
        continue;
      for (size_t i = 0; i < value.numbers.size(); ++i) {
        if (value.numbers[i] >= count)
          return BadOrdinal{static_cast<int>(value.numbers[i]), fmt::format("{} ({} had {} = {})", describe(exception),
                                                                            frame.function, name, describe(value))};
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<BadOrdinal> bad_ordinal(const Failing& failing) {
  const auto& [process, incident] = failing;
  const CudaStart* start = process.start();
  if (start == nullptr ||
      (start->result != 0 && start->result != cuda_result::kNoDevice && start->result != cuda_result::kInvalidDevice))
    return std::nullopt;
  if (incident.call == nullptr)
    return incident.exception != nullptr ? refused_by_framework(process, *incident.exception) : std::nullopt;

  const Call& call = *incident.call;
  const std::string evidence = outcome_of(process, call);
  if (process.devices.empty() && !call.is_nccl()) return BadOrdinal{0, evidence};
  std::vector<int> named;
  if (call.has_ordinals()) named = {call.as<Call::Ordinals>().ordinal, call.as<Call::Ordinals>().peer};
  for (const Member& member : process.members) {
    if (call.kind == CallKind::kCreateCommunicator && member.origin == Origin::kInitAll) named.push_back(member.device);
  }
  for (const int ordinal : named) {
    if (ordinal < 0 || ordinal >= process.device_count()) return BadOrdinal{ordinal, evidence};
  }
  return std::nullopt;
}

}  // namespace gputrace
