#include "tests/accuracy/generator/generator.hpp"

#include <stdexcept>

#include "tests/accuracy/generator/faults.hpp"
#include "tests/accuracy/model/executor.hpp"

namespace accuracy {
namespace {

// Just over the five seconds after which a report calls a wait long.
constexpr int kRealPatienceMs = 6500;

bool can_restart(const Plan& plan) { return !plan.launcher_is_tolerant && plan.processes.back().world == 0; }

bool runs_to_its_end(const Plan& plan) {
  const History history = execute(plan);
  for (size_t process = 0; process < plan.processes.size(); ++process) {
    const bool may_fail = std::ranges::count(plan.truth.recovered_from, static_cast<int>(process)) > 0;
    if (!may_fail && history.processes[process].exit_code != 0) return false;
  }
  return true;
}

// Some changes are harmless, such as swapping two collectives that no other rank has in common.
bool has_effect(const Plan& plan) { return plan.finishes_mismatches || !runs_to_its_end(plan); }

Plan make_job(const Plant& plant, Medium medium, Dice& dice) {
  for (;;) {
    Plan plan = make_workload(medium, plant.needs, dice);
    if (can_restart(plan) && dice.percent(12)) add_failed_attempt(plan, dice);
    if (!plant.apply(plan, dice.below(plan.workers.size()), dice)) continue;
    plan.truth.kind = plant.name;
    if (!plan.truth.is_healthy && !has_effect(plan)) continue;
    if (plan.truth.is_healthy && plan.cut_ms == 0 && !runs_to_its_end(plan))
      throw std::logic_error("a healthy job does not run to its end");
    return plan;
  }
}

void choose_ender(Plan& plan, Dice& dice) {
  plan.patience_ms = plan.is_real() ? kRealPatienceMs : dice.one_of<int>({30'000, 120'000, 600'000, 1'800'000});
  if (plan.truth.is_healthy) {
    if (plan.cut_ms > 0 && dice.percent(55)) plan.ender = Ender::kScheduler;
    return;
  }
  using enum Ender;
  plan.ender = dice.one_of<Ender>(
      {kNobody, kNobody, kNobody, kWatchdog, kWatchdog, kWatchdog, kWatchdog, kScheduler, kScheduler, kHangTimeout});
  if (plan.ender == kHangTimeout) plan.is_under_run = true;
  if (plan.ender != kWatchdog) return;
  plan.has_watchdog = true;
  // By default Gloo waits three times as long as NCCL, but one setting often serves for both.
  plan.host_patience_ms = plan.is_real() || dice.percent(50) ? plan.patience_ms : 3 * plan.patience_ms;
}

// Enough calls in each iteration to wrap the smallest ring.
void add_floods(Plan& plan) {
  constexpr int kLaunches = 700;
  for (Worker& worker : plan.workers) {
    Steps flooded;
    for (const Step& step : worker.steps) {
      if (step.label == "optimizer_step")
        flooded.push_back(
            {.action = Action::kFlood, .label = "elementwise", .number = kLaunches, .iteration = step.iteration});
      flooded.push_back(step);
    }
    worker.steps = std::move(flooded);
  }
}

void choose_losses(Plan& plan, Dice& dice) {
  if (dice.percent(60)) return;
  Losses& losses = plan.losses;
  losses.wraps_rings = dice.percent(40);
  losses.skews_clocks = plan.host_count > 1 && dice.percent(50);
  losses.is_read_elsewhere = !plan.is_real() && dice.percent(25);
  losses.hides_launchers = !plan.is_under_run && plan.failed_attempt.empty() && dice.percent(25);
  losses.kills_all_at_once = plan.ender == Ender::kScheduler && dice.percent(30);
  if (losses.wraps_rings && plan.is_real()) add_floods(plan);
  if (dice.percent(55)) return;
  // One file, or a host's. At least one rank stays.
  const int count = static_cast<int>(plan.processes.size());
  const int chosen = dice.below(count);
  const bool loses_host = plan.host_count > 1 && dice.percent(40);
  for (int process = 0; process < count; ++process) {
    const bool is_on_that_host = plan.processes[process].host == plan.processes[chosen].host;
    if (process == chosen || (loses_host && is_on_that_host)) losses.missing_files.push_back(process);
  }
}

}  // namespace

Plan generate(uint64_t seed, Medium medium) {
  Dice dice(seed * 2 + (medium == Medium::kReal ? 1 : 0));
  Plan plan = make_job(choose_plant(dice), medium, dice);
  choose_ender(plan, dice);
  choose_losses(plan, dice);
  return plan;
}

}  // namespace accuracy
