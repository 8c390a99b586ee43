#include "analyzers/profile/losses.hpp"

#include "analyzers/describe/words.hpp"
#include "analyzers/profile/loss_finder.hpp"

namespace gputrace {
namespace {

constexpr double kFewestSteps = 10;

// A busy host gives any job delays of a few milliseconds.
bool is_worth_a_note(const Loss& loss) {
  return loss.steps >= kFewestSteps && loss.share() >= 0.1 && loss.ns >= 2e6 && loss.ns * loss.steps >= 0.25e9;
}

std::vector<Loss> losses_since(const Job& job, const Processes& team, Locator& locator, uint64_t from_step) {
  const LossFinder finder(job, team, locator, from_step);
  std::vector<Loss> losses;
  const auto add = [&](std::optional<Loss> loss) {
    if (loss && is_worth_a_note(*loss)) losses.push_back(std::move(*loss));
  };
  if (team.size() > 1) {
    std::optional<Loss> by_host = finder.of_slow_hosts(), by_gpu = finder.of_slow_gpus();
    add(by_gpu && (!by_host || by_gpu->ns > by_host->ns) ? by_gpu : by_host);
    if (losses.empty() || !losses.front().is_serious()) add(finder.of_ranks_in_turn());
    if (losses.size() == 2) losses.erase(losses.begin() + (losses.back().is_serious() ? 0 : 1));
  }
  add(finder.of_all());
  // A loss that ranks have in turn also shows in the average of all ranks, so keep only one of the two.
  if (losses.size() == 2 && losses.front().who == Loss::Who::kRanksInTurn &&
      losses.front().cause == losses.back().cause)
    losses.erase(losses.begin() +
                 (losses.front().ns >= losses.back().ns && losses.front().is_named >= losses.back().is_named ? 1 : 0));
  return losses;
}

// For a slowdown that no loss explains. It says only which kind of time has grown.
Loss bare_slowdown(const Job& job, const Processes& team, const Slowdown& slowdown) {
  const Process& first = *team.front();
  const double growth_ns = slowdown.after.total() - slowdown.before.total();
  const bool waits_more = slowdown.after.waits() - slowdown.before.waits() > growth_ns / 2;
  const auto steps = static_cast<double>(first.time.open_step - slowdown.step);
  Loss loss{Loss::Who::kAll, Activity::kLaunching,   team,  {},   &first, {},
            growth_ns,       slowdown.after.total(), steps, steps};
  if (!waits_more) return loss;
  const bool is_own_work = slowdown.after[TimeUse::kOwnWait] - slowdown.before[TimeUse::kOwnWait] > growth_ns / 2;
  loss.cause = team.size() == 1 || is_own_work ? Activity::kGpu : Activity::kRanks;
  for (const Process* process : team) {
    if (!throttling_of(job, *process).empty()) loss.culprits.push_back(process);
  }
  if (loss.culprits.empty()) return loss;
  loss.who = loss.culprits.size() < team.size() ? Loss::Who::kSomeRanks : Loss::Who::kAll;
  loss.cause = Activity::kGpu;
  loss.shown = loss.culprits.front();
  loss.is_named = true;
  return loss;
}

// A cheap first test. Looking up source lines is expensive, and most jobs have too few steps or too little time in
// them.
bool may_lose_much(const Process* process) {
  const auto steps = static_cast<double>(process->time.measured_steps);
  return steps >= kFewestSteps && process->time.mean.total() * steps >= 0.25e9;
}

std::vector<Loss> losses_of_team(const Job& job, const Processes& team, Locator& locator) {
  if (std::ranges::none_of(team, may_lose_much)) return {};
  std::vector<Loss> losses = losses_since(job, team, locator, 0);
  const std::optional<Slowdown> slowdown = slowdown_of(team.front()->time);
  if (!slowdown) return losses;
  const double growth_ns = slowdown->after.total() - slowdown->before.total();
  bool is_explained = false;
  for (Loss& loss : losses_since(job, team, locator, slowdown->step)) {
    // A loss explains the slowdown only if it is about as large. A much larger one was there before.
    if (loss.ns < growth_ns / 2 || loss.ns > growth_ns * 2) continue;
    is_explained = true;
    const auto earlier = std::ranges::find_if(
        losses, [&](const Loss& one) { return (one.who == Loss::Who::kAll) == (loss.who == Loss::Who::kAll); });
    // A line that became slow in the middle of training is a fault, though host work in general is not.
    loss.is_named |= loss.cause == Activity::kHost && loss.shown->time.is_training() && loss.line && loss.line->frame &&
                     loss.line->ns >= std::max(growth_ns / 2, 10e6);
    loss.slowdown = slowdown;
    if (earlier == losses.end())
      losses.push_back(std::move(loss));
    else if (loss.is_serious() || !earlier->is_serious())
      *earlier = std::move(loss);
  }
  if (Loss loss = bare_slowdown(job, team, *slowdown);
      !is_explained && is_worth_a_note(loss) && std::ranges::count(losses, loss.who, &Loss::who) == 0) {
    loss.slowdown = slowdown;
    losses.push_back(std::move(loss));
  }
  return losses;
}

}  // namespace

bool Loss::is_serious() const { return is_named && share() >= 0.2 && ns >= 5e6 && ns * steps >= 0.5e9; }

std::vector<Loss> losses_of(const Job& job, Locator& locator) {
  std::vector<Loss> losses;
  for (const Processes& team : teams_of(job))
    std::ranges::move(losses_of_team(job, team, locator), std::back_inserter(losses));
  return losses;
}

std::string throttling_of(const Job& job, const Process& process) {
  constexpr std::pair<uint32_t, std::string_view> kReasons[] = {{kSoftwareThermal | kHardwareThermal, "it is too hot"},
                                                                {kPowerBrake, "its power supply braked it"},
                                                                {kHardwareSlowdown, "the hardware slowed it down"}};
  for (const GpuClocks& clocks : job.host_of(process).clocks) {
    const bool is_used = std::ranges::any_of(process.devices, [&](const Device& device) {
      return device.smi_index == clocks.smi_index && process.used(device.ordinal);
    });
    if (!is_used || clocks.slowed_looks < std::max(2U, clocks.looks / 20)) continue;
    for (const auto& [bits, words] : kReasons) {
      if ((clocks.reasons & bits) != 0)
        return fmt::format("NVML found it throttled at {} of {} looks, because {}", clocks.slowed_looks, clocks.looks,
                           words);
    }
  }
  return "";
}

}  // namespace gputrace
