#include "analyzers/rules/shared/lost_time.hpp"

namespace gputrace::rules::slow_step {
namespace {

Findings check(const Analysis& analysis) {
  Findings found;
  std::set<Activity> causes;
  std::vector<Loss> losses = analysis.losses();
  std::ranges::stable_sort(losses, std::greater(), &Loss::is_serious);
  for (const Loss& loss : losses) {
    // Each process that does not communicate has its own loss, so report each cause only once.
    if (loss.who != Loss::Who::kAll || !causes.insert(loss.cause).second) continue;
    // Beside a failure, a note on speed is noise.
    if (!loss.is_serious() && loss.shown->own_failure() != nullptr) continue;
    Finding finding = finding_for(analysis, loss);
    const bool is_one_of_several = loss.team.size() == 1 && analysis.job.rank_count() > 1;
    finding.summary = fmt::format(
        "{}{}{} of each step goes to {}{}", is_one_of_several ? fmt::format("on {}, ", name_of(*loss.shown)) : "",
        loss.slowdown ? fmt::format("steps became slower at about step {}: ", with_commas(loss.slowdown->step)) : "",
        share_words(loss), cause_words(loss), loss.team.size() > 1 ? ", on all ranks alike" : "");
    if (loss.cause == Activity::kRanks) finding.summary += "; --cupti tells which";
    found.push_back(std::move(finding));
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "slow-step",
    .meaning =
        "A lone GPU, or all ranks alike, lose a large share of each step, or steps became slower and stayed so. It is "
        "a "
        "warning if a fifth or more goes to a named cause, and otherwise a note. Time on the host counts only if the "
        "GPU "
        "ran out of work meanwhile. The warm-up and checkpoints do not count.",
    .example = "A DataLoader with num_workers=0 decodes images for 180 ms, and the GPU then works for 20 ms.",
    .fix = "It depends on the cause, which the finding names. `gputrace steps` shows all of a step.",
    .data =
        "cause (data, garbage-collection, compilation, allocator, hidden-waits, cpu, host, launching, gpu or "
        "gpu-or-link), lost_percent, lost_ms, step_ms, steps, since_step",
    .depth = Depth::kObservation,
    .check = check};

}  // namespace gputrace::rules::slow_step
