#include "analyzers/model/job.hpp"

namespace gputrace {

std::optional<uint64_t> Job::step() const {
  // Processes without a rank may be helpers, or run one after another, so there the furthest counts.
  const auto preference = [](const Process& process) {
    const uint64_t count = process.steps.count;
    return std::tuple(process.steps.basis, !process.rank, process.rank ? count : UINT64_MAX - count);
  };
  const Process* best = nullptr;
  for (const auto& process : processes) {
    if (process->steps.basis == Steps::Basis::kNone || process->was_replaced) continue;
    if (best == nullptr || preference(*process) < preference(*best)) best = process.get();
  }
  return best != nullptr ? std::optional(best->steps.count) : std::nullopt;
}

}  // namespace gputrace
