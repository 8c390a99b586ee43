#include "analyzers/rules/shared/leaks.hpp"
#include "analyzers/rules/shared/memory.hpp"

namespace gputrace::rules::memory_growth {
namespace {

// Growth over fewer steps may be a warm-up.
constexpr uint64_t kFewestSteps = 16;

std::optional<Finding> check_gpu(const Analysis& analysis, const Process& process, const MemoryProfile& memory) {
  const std::optional<Growth> growth = growth_of(process, memory);
  const Device* device = process.device(memory.ordinal);
  if (!growth || device == nullptr || growth->to_step - growth->from_step < kFewestSteps) return std::nullopt;
  const uint64_t room = device->total_bytes - std::min(device->total_bytes, growth->reached);
  const double steps_left = static_cast<double>(room) / growth->bytes_per_step();
  // The further away the GPU is from being full, the likelier it is that the growth stops first.
  const double lengths_ahead = static_cast<double>(room) / static_cast<double>(growth->bytes);
  if (lengths_ahead > 500) return std::nullopt;
  // A finished loop that does not train may have gathered its results on purpose.
  const bool may_be_meant = process.succeeded() && !process.time.is_training();
  const bool is_near = lengths_ahead <= (may_be_meant ? 4 : 50);

  const auto last_step = growth->to_step + static_cast<uint64_t>(steps_left);
  Finding finding{
      .severity = is_near ? Severity::kWarning : Severity::kNote,
      .confidence = Confidence::kProbable,
      .summary = fmt::format("memory on {} {}, and will probably run out at about step {}",
                             gpu_name(process, memory.ordinal), describe(*growth), with_commas(last_step)),
      .evidence = {fmt::format("the process had reached {} of {}; at this pace, the GPU is full in {}",
                               byte_size(growth->reached), byte_size(device->total_bytes),
                               duration(static_cast<int64_t>(std::min(steps_left * process.time.mean.total(), 1e18))))},
      .data = {{"ordinal", memory.ordinal},
               {"bytes_per_step", static_cast<int64_t>(growth->bytes_per_step())},
               {"held_bytes", growth->reached},
               {"total_bytes", device->total_bytes},
               {"steps_left", static_cast<int64_t>(steps_left)}},
      .culprits = {{&process, memory.ordinal}},
      .merge_key = ""};
  finding.place = {&process, explain_growth(analysis, process, memory, finding)};
  return finding;
}

Findings check(const Analysis& analysis) {
  // If memory has already run out, the out-of-memory rule reports the growth.
  for (const Failing& failing : analysis.own_incidents()) {
    if (failing.incident.severity == Severity::kError && memory_shortage(analysis.job, failing)) return {};
  }
  Findings found;
  for (const auto& process : analysis.job.processes) {
    for (const MemoryProfile& memory : process->memory) {
      if (auto finding = check_gpu(analysis, *process, memory)) found.push_back(std::move(*finding));
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "memory-growth",
    .meaning =
        "A process's GPU memory has grown steadily for 16 steps or more, up to its latest one. It is a warning if the "
        "GPU will be full within 50 times as many steps, or 4 times for a loop that does not train and has finished. "
        "`gputrace run` and `watch` print the warning at once, so they may print one for memory that later levels "
        "off; a report made after that has none.",
    .example = "`total += loss` keeps each step's graph, and with it 256 MiB of activations.",
    .fix = "Let go of what each step keeps. `gputrace memory` shows the growth by line.",
    .data = "ordinal, bytes_per_step, held_bytes, total_bytes, steps_left",
    .depth = Depth::kObservation,
    .foretells_failure = true,
    .check = check};

}  // namespace gputrace::rules::memory_growth
