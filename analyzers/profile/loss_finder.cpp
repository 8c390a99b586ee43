#include "analyzers/profile/loss_finder.hpp"

#include "analyzers/knowledge/purposes.hpp"

namespace gputrace {
namespace {

using enum Activity;

// Checkpoints are not counted as lost time, and neither is a server's wait for requests.
constexpr Activity kHostCauses[] = {kData, kCollection, kCompilation, kAllocator,
                                    kHost, kLaunching,  kAfterWait,   kNoCpu};

bool counts_as(const TimeSpent& spent, const Portion& portion, Activity cause) {
  return portion.activity == cause ||
         (cause == kHost && portion.activity == kResting && spent.process->time.is_training());
}

double sum_of(const TimeSpent& spent, Activity cause, double Portion::*field) {
  double sum = 0;
  for (const Portion& portion : spent.portions) sum += counts_as(spent, portion, cause) ? portion.*field : 0;
  return sum;
}

// The step's kernel time from CUPTI, or else the time that the host waited for GPU work that included no collective.
double gpu_ns_of(const StepSpan& step, bool by_kernel_times) {
  return by_kernel_times ? step.kernel_ns : step.each[TimeUse::kOwnWait];
}

std::vector<StepSpan> steps_with_kernel_times(const Process& process, uint64_t from_step) {
  std::vector<StepSpan> steps = recent_steps(process.time, from_step);
  std::erase_if(steps, [](const StepSpan& step) { return step.kernel_ns < 0; });
  return steps;
}

bool all_have_kernel_times(const Processes& team, uint64_t from_step) {
  constexpr size_t kFewestSteps = 4;
  return std::ranges::all_of(team, [&](const Process* process) {
    return steps_with_kernel_times(*process, from_step).size() >= kFewestSteps;
  });
}

// Without recorded communicators, a wait behind a collective cannot be told from any other wait.
bool sees_collectives(const Processes& team) {
  return std::ranges::none_of(team, [](const Process* process) { return process->members.empty(); });
}

// The rank that came last in one step, and what held it up.
struct Lateness {
  size_t rank;
  Activity cause;
  uint32_t total;
  double ns;
};

}  // namespace

LossFinder::LossFinder(const Job& job, const Processes& team, Locator& locator, uint64_t from_step)
    : job_(job), team_(team), locator_(locator), from_step_(from_step) {
  for (const Process* process : team) {
    ranks_.push_back(time_spent(*process, locator, from_step));
    step_ns_ = std::max(step_ns_, ranks_.back().mean.total());
    is_pipeline_ |= std::ranges::any_of(process->members, [&](const Member& member) {
      // In an all-to-all, every other rank is a peer. A pipeline stage exchanges data only with its neighbours.
      constexpr size_t kMostChannels = 4;
      return member.transfer_count >= process->time.measured_steps && member.transfers.size() <= kMostChannels;
    });
  }
}

double LossFinder::steady_ns(const TimeSpent& spent, Activity cause) const {
  if (cause != kNoCpu) return sum_of(spent, cause, &Portion::steady_ns);
  return spent.process->time.queued_share * spent.mean.total();
}

double LossFinder::lost_ns(const TimeSpent& spent, Activity cause) const {
  // A thread also queues for a CPU while it spins in a wait, and that costs nothing.
  if (cause == kNoCpu)
    return spent.mean.waits() < spent.mean.total() / 2 ? steady_ns(spent, cause) - spent.mean.waits() / 2 : 0;
  const double lost = sum_of(spent, cause, &Portion::lost_ns);
  // Without the waits, the host's work and the GPU's would overlap, which saves the shorter of the two.
  if (cause == kAfterWait) return std::min(lost, spent.sum(&Portion::steady_ns, kGpu));
  return lost;
}

Loss LossFinder::blank(Loss::Who who, Activity cause, const TimeSpent& shown) const {
  return {.who = who,
          .cause = cause,
          .team = team_,
          .shown = shown.process,
          .step_ns = step_ns_,
          .steps = shown.steps,
          .late_steps = shown.steps};
}

void LossFinder::add_line(const TimeSpent& spent, Loss& loss) const {
  std::vector<Portion> portions = spent.portions;
  std::erase_if(portions, [&](const Portion& portion) { return !counts_as(spent, portion, loss.cause); });
  const std::vector<Line> lines = lines_of(*spent.process, portions, &Portion::steady_ns, locator_);
  // Where no line stands out, naming one would mislead.
  if (!lines.empty() && lines.front().ns >= steady_ns(spent, loss.cause) / 3) loss.line = lines.front();
  loss.is_upper_bound = sum_of(spent, loss.cause, &Portion::idle_ns) < loss.ns * 0.8;
}

// The first rank of a server waits for a request, and then broadcasts it to the others.
bool LossFinder::may_be_serving(const TimeSpent& spent) const {
  return !spent.process->time.is_training() && std::ranges::any_of(spent.process->members, [&](const Member& member) {
    const auto sent = std::ranges::count_if(member.collectives, [&](const Operation& operation) {
      return operation.kind == OperationKind::kBroadcast && operation.root == member.rank;
    });
    return sent > 1;
  });
}

std::optional<Loss> LossFinder::of_slow_hosts() const {
  // Time that even the faster ranks spend on an activity is the baseline, and is blamed on no rank.
  std::map<Activity, double> usual;
  for (const Activity cause : kHostCauses)
    usual[cause] = quantile_of(ranks_, 0.25, [&](const TimeSpent& spent) { return steady_ns(spent, cause); });
  const auto host_ns = [](const TimeSpent& spent) {
    return spent.mean.host() - spent.sum(&Portion::ns, kRanks) + spent.mean[TimeUse::kNccl];
  };
  const double usual_host_ns = quantile_of(ranks_, 0.25, host_ns);

  struct Excess {
    const TimeSpent* spent;
    Activity cause;
    double ns;
  };
  std::vector<Excess> excesses;
  for (const TimeSpent& spent : ranks_) {
    Excess excess{&spent, kHost, 0};
    double largest = 0, no_cpu_ns = 0;
    for (const Activity cause : kHostCauses) {
      if (is_pipeline_ && (cause == kLaunching || cause == kAfterWait)) continue;
      const double ns = std::max(0.0, std::min(steady_ns(spent, cause) - usual[cause], lost_ns(spent, cause)));
      (cause == kNoCpu ? no_cpu_ns : excess.ns) += ns;
      if (cause != kNoCpu && ns > largest) std::tie(excess.cause, largest) = std::pair(cause, ns);
    }
    // A lack of CPU makes everything else look slow.
    if (no_cpu_ns > excess.ns / 2) excess = {&spent, kNoCpu, std::max(no_cpu_ns, excess.ns)};
    excess.ns = std::min(excess.ns, host_ns(spent) - usual_host_ns);
    excesses.push_back(excess);
  }
  const Excess worst = std::ranges::max(excesses, {}, &Excess::ns);
  if (worst.ns <= 0) return std::nullopt;
  Loss loss = blank(Loss::Who::kSomeRanks, worst.cause, *worst.spent);
  loss.ns = worst.ns;
  for (const Excess& excess : excesses) {
    if (excess.ns >= worst.ns / 2) loss.culprits.push_back(excess.spent->process);
  }
  add_line(*worst.spent, loss);
  const double queued = worst.spent->process->time.queued_share;
  const bool is_plainly_starved = queued >= 0.4 && queued * step_ns_ >= 4 * usual[kNoCpu];
  // Ranks that launch more, or that a busy host has slowed, may just have longer inputs or bad luck.
  const bool may_be_chance = (worst.cause == kNoCpu && !is_plainly_starved) ||
                             ((worst.cause == kLaunching || worst.cause == kAfterWait) && worst.ns < 2 * usual_host_ns);
  loss.is_named = !may_be_chance && !may_be_serving(*worst.spent);
  return loss;
}

std::optional<Loss> LossFinder::of_slow_gpus() const {
  const bool by_kernel_times = all_have_kernel_times(team_, from_step_);
  if (!by_kernel_times && !sees_collectives(team_)) return std::nullopt;
  std::vector<double> gpu_ns;
  for (const Process* process : team_) {
    const auto steps =
        by_kernel_times ? steps_with_kernel_times(*process, from_step_) : recent_steps(process->time, from_step_);
    gpu_ns.push_back(quantile_of(steps, 0.3, [&](const StepSpan& step) { return gpu_ns_of(step, by_kernel_times); }));
  }
  const double usual_ns = quantile(gpu_ns, 0.25);
  const size_t worst = std::ranges::max_element(gpu_ns) - gpu_ns.begin();
  Loss loss = blank(Loss::Who::kSomeRanks, kGpu, ranks_[worst]);
  std::vector<double> others_waits;
  for (size_t rank = 0; rank < team_.size(); ++rank) {
    const TimeUses step = typical_step(team_[rank]->time, from_step_);
    if (gpu_ns[rank] - usual_ns > (gpu_ns[worst] - usual_ns) / 2)
      loss.culprits.push_back(team_[rank]);
    else
      others_waits.push_back(step[TimeUse::kSharedWait] + step[TimeUse::kNccl]);
  }
  // A slow GPU loses time only to the extent that the other ranks wait for it.
  loss.ns = std::min(gpu_ns[worst] - usual_ns, quantile(others_waits, 0.5));
  if (loss.culprits.empty() || loss.ns <= 0) return std::nullopt;
  loss.by_kernel_times = by_kernel_times;
  loss.is_named = !is_pipeline_ || !throttling_of(job_, *team_[worst]).empty();
  return loss;
}

std::optional<Loss> LossFinder::of_ranks_in_turn() const {
  const std::vector<StepSpan> steps = recent_steps(team_.front()->time, from_step_);
  const bool by_kernel_times = all_have_kernel_times(team_, from_step_);
  const bool knows_gpu_times = by_kernel_times || sees_collectives(team_);
  const auto part = [&](const StepSpan& step, Activity cause) -> double {
    if (cause == kGpu) return knows_gpu_times ? std::max(gpu_ns_of(step, by_kernel_times), 0.0) : 0;
    if (cause == kCollection) return step.each[TimeUse::kCollection];
    if (cause == kLaunching) return step.each[TimeUse::kWork] + step.each[TimeUse::kAfterWait];
    return step.each.host() - step.each[TimeUse::kCollection] - step.each[TimeUse::kWork] -
           step.each[TimeUse::kAfterWait];
  };
  const auto duration_of = [](const StepSpan& step) { return step.each.total(); };
  const double calm_ns = quantile_of(steps, 0.1, duration_of);

  std::vector<Lateness> late;
  double compared = 0, all_ns = 0;
  for (const StepSpan& own : steps) {
    std::vector<StepSpan> same;
    same.reserve(team_.size());
    for (const Process* process : team_) {
      if (const StepSpan* span = span_at(process->time.recent, own.first_step + own.steps - 1)) same.push_back(*span);
    }
    if (same.size() < team_.size()) continue;
    ++compared;
    all_ns += duration_of(own);
    Lateness worst{};
    for (const Activity cause : {kCollection, kHost, kLaunching, kGpu}) {
      const auto measure = [&](const StepSpan& step) { return part(step, cause); };
      const size_t rank = std::ranges::max_element(same, {}, measure) - same.begin();
      const double excess_ns = measure(same[rank]) - quantile_of(same, 0.5, measure);
      // GPU work may have hidden the delay. It counts as far as the step was longer, or in full if the late rank hardly
      // waited.
      const bool hardly_waited = cause != kGpu && same[rank].each.waits() < excess_ns / 4;
      const double ns = hardly_waited ? excess_ns : std::min(excess_ns, duration_of(same[rank]) - calm_ns);
      if (ns > worst.ns) worst = {rank, cause, same[rank].longest, ns};
    }
    if (worst.ns >= std::max(calm_ns / 10, 1e6)) late.push_back(worst);
  }

  // Take the activity of a pause from the stack samples at its place.
  std::map<std::pair<size_t, uint32_t>, Portion> main_portions;
  for (Lateness& one : late) {
    const auto [known, is_new] = main_portions.try_emplace({one.rank, one.total});
    for (size_t index = 0; is_new && index < ranks_[one.rank].portions.size(); ++index) {
      const Portion& portion = ranks_[one.rank].portions[index];
      if (portion.total != nullptr && portion.total->id == one.total && portion.ns > known->second.ns)
        known->second = portion;
    }
    if (one.cause == kHost && !is_dense(known->second.use)) one.cause = known->second.activity;
  }
  std::map<Activity, double> by_cause;
  for (const Lateness& one : late) by_cause[one.cause] += one.ns;
  for (const Activity harmless : {kCheckpoint, kResting, kRanks}) by_cause.erase(harmless);
  if (by_cause.empty()) return std::nullopt;
  const Activity cause = std::ranges::max_element(by_cause, {}, [](const auto& entry) { return entry.second; })->first;
  std::erase_if(late, [&](const Lateness& one) { return one.cause != cause; });

  // Cap each delay, so that one long pause cannot decide the result.
  const double most_ns = 4 * quantile_of(late, 0.75, [](const Lateness& one) { return one.ns; });
  std::map<size_t, double> by_rank;
  std::vector<Portion> portions;
  double sum_ns = 0;
  for (const Lateness& one : late) {
    by_rank[one.rank] += std::min(one.ns, most_ns);
    sum_ns += std::min(one.ns, most_ns);
  }
  const auto [latest, latest_ns] =
      *std::ranges::max_element(by_rank, {}, [](const auto& entry) { return entry.second; });
  constexpr size_t kFewestLateSteps = 6;
  if (late.size() < kFewestLateSteps || latest_ns > sum_ns * 0.85) return std::nullopt;

  Loss loss = blank(Loss::Who::kRanksInTurn, cause, ranks_[latest]);
  loss.ns = sum_ns / compared;
  loss.step_ns = all_ns / compared;
  loss.steps = compared;
  loss.late_steps = static_cast<double>(late.size());
  loss.by_kernel_times = cause == kGpu && by_kernel_times;
  for (const Lateness& one : late) {
    if (one.rank != latest || cause == kGpu) continue;
    portions.push_back(main_portions.at({one.rank, one.total}));
    portions.back().ns = std::min(one.ns, most_ns);
  }
  const std::vector<Line> lines = lines_of(*loss.shown, portions, &Portion::ns, locator_);
  if (!lines.empty() && lines.front().frame && lines.front().ns >= latest_ns * 0.6) loss.line = lines.front();
  // A busy host also delays ranks in turn, but more briefly, and at no line in particular.
  const bool is_long = quantile_of(late, 0.5, [](const Lateness& one) { return one.ns; }) >= 20e6;
  const bool is_habit = loss.late_steps >= compared / 2 && is_long && loss.shown->time.is_training() && !is_pipeline_;
  loss.is_named = cause == kCollection || (cause == kData && loss.line && loss.line->is_certain) ||
                  (is_habit && (loss.by_kernel_times || (cause != kLaunching && loss.line)));
  return loss;
}

bool LossFinder::is_named_for_all(const TimeSpent& spent, const Loss& loss) const {
  const bool trains = spent.process->time.is_training();
  const double each_ns = loss.line && loss.line->calls > 0 ? loss.line->ns / loss.line->calls : 0;
  switch (loss.cause) {
    case kData:
      return (loss.line && loss.line->is_certain) || (trains && loss.ns >= 10e6);
    case kAfterWait:
      return loss.line && loss.line->calls >= 8;
    case kNoCpu:
      return spent.process->time.throttled_share >= 0.2;
    case kHost:
      // Any host has work of its own. It is a cause only if one line outside the model takes most of the step.
      return trains && !is_pipeline_ && !loss.is_upper_bound && loss.line && loss.line->ns >= step_ns_ / 2 &&
             each_ns >= 20e6 && !passes(spent.process->stacks.python(loss.line->site.python), Landmark::kModuleCall);
    default:
      return loss.cause != kLaunching;
  }
}

std::optional<Loss> LossFinder::of_all() const {
  std::optional<Loss> found;
  for (const Activity cause : kHostCauses) {
    const auto lost = [&](const TimeSpent& spent) { return lost_ns(spent, cause); };
    double ns = quantile_of(ranks_, 0.25, lost);
    // It is no fault that launching takes longer than the GPU's work; `gputrace steps` shows that.
    if (cause == kLaunching || ns < step_ns_ / 10) continue;
    const TimeSpent& shown = *std::ranges::find(ranks_, ns, lost);
    if (const auto steps = steps_with_kernel_times(*shown.process, from_step_); !steps.empty())
      ns = std::min(ns, step_ns_ - quantile_of(steps, 0.5, [](const StepSpan& step) { return step.kernel_ns; }));
    Loss loss = blank(Loss::Who::kAll, cause, shown);
    loss.ns = ns;
    add_line(shown, loss);
    loss.is_named = is_named_for_all(shown, loss);
    const bool has_line = loss.line && loss.line->frame;
    if (!loss.is_named && (cause == kAfterWait || cause == kNoCpu || !has_line)) continue;
    // A lack of CPU makes everything else look slow.
    const auto weight = [](const Loss& one) { return std::tuple(one.is_serious(), one.cause == kNoCpu, one.ns); };
    if (!found || weight(loss) > weight(*found)) found = std::move(loss);
  }
  return found;
}

}  // namespace gputrace
