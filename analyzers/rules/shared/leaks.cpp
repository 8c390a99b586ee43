#include "analyzers/rules/shared/leaks.hpp"

namespace gputrace {

std::string describe(const Growth& growth) {
  return fmt::format("grew by {} in each step, from step {} to {}",
                     byte_size(static_cast<uint64_t>(growth.bytes_per_step())), with_commas(growth.from_step),
                     with_commas(growth.to_step));
}

Site explain_growth(const Analysis& analysis, const Process& process, const MemoryProfile& memory, Finding& finding) {
  const auto [allocator, line] =
      fastest_grower(libraries_of(process, memory, telling_moment(memory), analysis.locator));
  const bool caches = allocator.kind == Allocator::Kind::kCache || allocator.kind == Allocator::Kind::kArena;
  finding.fix =
      caches
          ? "find what each step keeps: a list or cache that only grows, a loss that is summed with its graph (keep "
            "loss.item() or .detach() instead), or outputs outside torch.no_grad(); a smaller batch only delays the end"
          : "free what each step allocates, or allocate it once before the loop";
  if (allocator.kind == Allocator::Kind::kNccl)
    finding.fix = "make each communicator or process group once, or destroy it after use";
  if (!line) return {};
  const std::string place = analysis.where(process, line->site);
  finding.evidence.push_back(
      caches ? fmt::format("{}'s cache grew most at {}, by {}; that is where it needed more, and what is kept may be "
                           "made elsewhere",
                           allocator.name, place, byte_size(line->grown))
             : fmt::format("{} of that was allocated at {}, and not freed", byte_size(line->grown), place));
  return line->site;
}

}  // namespace gputrace
