#include "analyzers/rules/shared/lost_time.hpp"

#include <bit>
#include <cmath>

namespace gputrace {
namespace {

using enum Activity;

constexpr std::string_view kUseCupti = "run with `gputrace run --cupti`, which times each rank's kernels";

std::string fix_for(const Loss& loss, bool is_throttled) {
  const bool in_turn = loss.who == Loss::Who::kRanksInTurn, is_some = loss.who == Loss::Who::kSomeRanks;
  switch (loss.cause) {
    case kData:
      return fmt::format(
          "{}prepare batches ahead of the step: with a DataLoader, raise num_workers and set pin_memory=True and "
          "persistent_workers=True; if that is not enough, make each sample cheaper to read and decode",
          is_some
              ? "see why that rank's data comes more slowly than the others' (its disk, its share of the files), and "
              : "");
    case kCollection:
      return fmt::format(
          "call gc.freeze() once the job is set up, so that the garbage collector passes over what lives long{}",
          loss.team.size() > 1 ? "; or call gc.disable(), and gc.collect() at the same step on every rank, now and then"
                               : ", and do not call gc.collect() in every step");
    case kCompilation:
      return "keep shapes and constants the same from step to step, or mark them as dynamic; TORCH_LOGS=recompiles "
             "says what changes";
    case kAllocator:
      return "do not call empty_cache() or allocate afresh in every step; if the GPU is nearly full, the allocator "
             "does "
             "that by itself, which a smaller batch or PYTORCH_ALLOC_CONF=expandable_segments:True stops";
    case kAfterWait:
      return "keep values on the GPU, and read them once in a step or less often; each .item(), .cpu() or `if tensor:` "
             "waits";
    case kNoCpu:
      return "give the job more cores (--cpus-per-task, limits.cpu), do not bind ranks to the same ones, and lower "
             "OMP_NUM_THREADS or the number of loader workers";
    case kGpu:
      if (is_throttled)
        return "have that GPU's cooling and power checked (`nvidia-smi -q -d PERFORMANCE,TEMPERATURE`), and use "
               "another meanwhile";
      if (in_turn) return "give the ranks equal work in each step, as by batching inputs of like length";
      return is_some ? "check that this rank has no more work than the others, and that nothing else uses its GPU; if "
                       "so, try it on another GPU"
                     : "see whether the work grew at that step, as with longer inputs, or something else began to use "
                       "the GPU";
    case kRanks:
      return std::string(kUseCupti);
    default:
      if (in_turn) return "give the ranks equal work in each step, as by batching inputs of like length";
      return loss.line && loss.line->frame
                 ? "do that less often, or on another thread, so that the GPUs have work meanwhile"
                 : "`gputrace steps` shows where its time goes, by line";
  }
}

void add_evidence(const Loss& loss, Finding& finding) {
  std::vector<std::string>& evidence = finding.evidence;
  if (loss.slowdown) {
    evidence.push_back(fmt::format("at about step {}, a step went from {} to {}", with_commas(loss.slowdown->step),
                                   fine_duration(loss.slowdown->before.total()),
                                   fine_duration(loss.slowdown->after.total())));
  }
  evidence.push_back(fmt::format("over {}, that is {} of the {} that a step takes on average",
                                 counted(std::llround(loss.steps), "step"), fine_duration(loss.ns),
                                 fine_duration(loss.step_ns)));
  if (loss.cause == kAfterWait && loss.line)
    evidence.push_back(fmt::format("that line waits for the GPU {:.0f} times in a step", loss.line->calls));
  if (loss.cause == kNoCpu && loss.shown->time.throttled_share > 0.05)
    evidence.push_back(
        fmt::format("its cgroup was over its CPU quota for {} of the time", percent(loss.shown->time.throttled_share)));
  if (loss.cause == kRanks) evidence.emplace_back("the hosts' times cannot tell a slow GPU from a slow link");
  if (loss.cause == kGpu && loss.who != Loss::Who::kAll && !loss.slowdown)
    evidence.emplace_back(loss.by_kernel_times
                              ? "this is by CUPTI's times of the kernels"
                              : "this is by the hosts' waits for work that comes before any collective");
  if (loss.line && loss.line->after)
    evidence.push_back(
        fmt::format("no call was made in between{}; `gputrace run` finds the line itself in a longer job",
                    loss.cause == kData ? ", and the second copies to the GPU, so it is probably a loader" : ""));
  if (loss.is_upper_bound && loss.cause != kNoCpu)
    evidence.emplace_back("the GPU ran out of work meanwhile, but may have had some for a part of that time");
}

}  // namespace

std::string share_words(const Loss& loss) { return (loss.is_upper_bound ? "up to " : "") + percent(loss.share()); }

std::string cause_words(const Loss& loss) {
  if (loss.cause == kRanks) return "slower GPU work or slower collectives";
  if (loss.cause == kGpu) return "work that takes longer on the GPU";
  const std::string place = loss.line ? place_of(*loss.shown, *loss.line) : "";
  const std::string_view words = loss.cause == kAfterWait ? "hidden waits for the GPU" : activity_words(loss.cause);
  return place.empty() ? std::string(words) : fmt::format("{} {}", words, place);
}

Finding finding_for(const Analysis& analysis, const Loss& loss) {
  const std::string throttling = loss.cause == kGpu ? throttling_of(analysis.job, *loss.shown) : "";
  const bool is_inferred = loss.is_upper_bound || (loss.line && loss.line->after) ||
                           (loss.cause == kGpu && !loss.by_kernel_times) || loss.cause == kRanks;
  Finding finding{
      .severity = loss.is_serious() ? Severity::kWarning : Severity::kNote,
      .confidence = proven_if(!is_inferred),
      .category = loss.cause == kNoCpu ? Category::kConfig : Category::kCode,
      .fix = fix_for(loss, !throttling.empty()),
      .data = {{"cause", loss.cause == kRanks ? "gpu-or-link" : activity_name(loss.cause)},
               {"lost_percent", std::llround(loss.share() * 100)},
               {"lost_ms", std::llround(loss.ns / 1e6)},
               {"step_ms", std::llround(loss.step_ns / 1e6)},
               {"steps", std::llround(loss.steps)},
               {"since_step", loss.slowdown ? Fact::Value(static_cast<int64_t>(loss.slowdown->step)) : Fact::Value()}}};
  if (loss.cause == kGpu || loss.cause == kRanks)
    finding.category = throttling.empty() ? Category::kUnknown : Category::kHardware;
  // A slow job is still making progress, and whether to move it is its owner's choice.
  if (finding.category == Category::kUnknown) finding.action = Action::kNone;
  add_evidence(loss, finding);
  if (!throttling.empty()) finding.evidence.push_back(throttling);
  for (const Process* process : loss.culprits) {
    const bool has_one_gpu = std::has_single_bit(process->used_devices);
    finding.culprits.push_back({process, has_one_gpu ? std::countr_zero(process->used_devices) : kNoDevice});
  }
  if (loss.line && loss.line->frame) finding.place = {loss.shown, loss.line->site};
  if (loss.slowdown) finding.step = loss.slowdown->step;
  return finding;
}

}  // namespace gputrace
