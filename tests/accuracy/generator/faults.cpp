#include "tests/accuracy/generator/faults.hpp"

#include <csignal>
#include <functional>
#include <optional>
#include <set>

namespace accuracy {
namespace {

using enum OperationKind;
using Fits = std::function<bool(const Step&)>;

constexpr int kForeverMs = 1'000'000'000;

// The index of a random step of the training loop.
std::optional<size_t> choose_step(const Plan& plan, int worker, Dice& dice, const Fits& fits) {
  const Steps& steps = plan.workers[worker].steps;
  std::vector<size_t> places;
  for (size_t index = 0; index < steps.size(); ++index) {
    const int iteration = steps[index].iteration;
    if (iteration >= plan.first_open_iteration && iteration < plan.iterations && fits(steps[index]))
      places.push_back(index);
  }
  return places.empty() ? std::nullopt : std::optional(dice.one_of(places));
}

bool anywhere(const Step&) { return true; }
bool starts_iteration(const Step& step) { return step.action == Action::kPause; }
bool is_blocking(const Step& step) { return step.action == Action::kCommunicate && !step.is_async; }

Steps::iterator at(Steps& steps, size_t index) { return steps.begin() + static_cast<ptrdiff_t>(index); }

void insert(Steps& steps, size_t index, Steps added) {
  for (Step& step : added) step.iteration = steps[index].iteration;
  steps.insert(at(steps, index), added.begin(), added.end());
}

bool insert_somewhere(Plan& plan, int worker, Dice& dice, const Fits& fits, const Steps& added) {
  const auto index = choose_step(plan, worker, dice, fits);
  if (index) insert(plan.workers[worker].steps, *index, added);
  return index.has_value();
}

std::vector<int> processes_of(const Plan& plan, const std::vector<int>& workers) {
  std::set<int> processes;
  for (const int worker : workers) processes.insert(plan.workers[worker].process);
  return {processes.begin(), processes.end()};
}

void blame(Plan& plan, int worker, std::vector<std::string> rules) {
  plan.truth.guilty = {plan.workers[worker].process};
  plan.truth.rules = std::move(rules);
}

// One against one, before either has shown what it usually does.
void allow_tie(Plan& plan, const std::vector<int>& sides, int iteration) {
  if (sides.size() != 2 || iteration > 0) return;
  plan.truth.is_tie = true;
  plan.truth.also_right = {{}, processes_of(plan, sides)};
}

std::vector<int> parties_to(const Plan& plan, int worker, const Step& step) {
  const Group& group = plan.groups[step.group];
  if (step.is_collective()) return group.workers;
  std::set<int> parties = {worker};
  for (const Message& message : step.messages) parties.insert(group.workers[message.peer]);
  return {parties.begin(), parties.end()};
}

// How many of the steps that fit have run once step `last` has, counting those in graphs.
int runs_through(const Worker& worker, size_t last, const Fits& fits) {
  int runs = 0;
  for (size_t index = 0; index <= last; ++index) {
    const Step& step = worker.steps[index];
    if (step.action == Action::kReplay) runs += static_cast<int>(std::ranges::count_if(worker.graph, fits));
    if (fits(step)) ++runs;
  }
  return runs;
}

// Deaths and absences.

bool kill(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"dead-rank"});
  return insert_somewhere(plan, worker, dice, anywhere,
                          {{.action = Action::kSignal, .label = "killed", .number = SIGKILL}});
}

bool crash(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"dead-rank", "unexplained-failure"});
  const Step step{.action = Action::kSignal, .label = "crash", .number = dice.one_of<int>({SIGSEGV, SIGABRT})};
  return insert_somewhere(plan, worker, dice, anywhere, {step});
}

bool raise_error(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"dead-rank", "unexplained-failure"});
  const int exit_delay_ms = dice.one_of<int>({0, 0, 0, 300, 2000, kForeverMs});
  const Step step{.action = Action::kRaise, .label = "bad sample", .milliseconds = exit_delay_ms};
  return insert_somewhere(plan, worker, dice, anywhere, {step});
}

bool raise_everywhere(Plan& plan, int worker, Dice& dice) {
  const int iteration = dice.between(plan.first_open_iteration, plan.iterations - 1);
  const Group& world = plan.groups[plan.workers[worker].world_group];
  for (const int member : world.workers) {
    const Step step{.action = Action::kRaise, .label = "bad shapes", .milliseconds = dice.one_of<int>({0, 500, 3000})};
    const auto is_the_place = [&](const Step& other) {
      return other.iteration == iteration && starts_iteration(other);
    };
    if (!insert_somewhere(plan, member, dice, is_the_place, {step})) return false;
  }
  plan.truth.rules = {"unexplained-failure"};
  plan.truth.guilty = processes_of(plan, world.workers);
  plan.truth.also_right = {{}};
  return true;
}

bool stick(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"missing-rank"});
  return insert_somewhere(plan, worker, dice, anywhere, {{Action::kStick, "stuck"}});
}

bool stick_before_group(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"missing-rank"});
  Steps& steps = plan.workers[worker].steps;
  std::vector<size_t> places;
  for (size_t index = 1; index < steps.size(); ++index) {
    if (steps[index].action == Action::kJoin || steps[index].action == Action::kSplit) places.push_back(index);
  }
  if (!places.empty()) insert(steps, dice.one_of(places), {{Action::kStick, "stuck"}});
  return !places.empty();
}

bool stick_before_host_barrier(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"missing-rank"});
  const auto is_barrier = [](const Step& step) { return step.action == Action::kHostBarrier; };
  return insert_somewhere(plan, worker, dice, is_barrier, {{Action::kStick, "stuck"}});
}

bool leave_early(Plan& plan, int worker, Dice& dice) {
  blame(plan, worker, {"dead-rank"});
  Steps leaving = {{Action::kExit, "out of data"}};
  const bool is_tidy = plan.workers[worker].graph.empty() && dice.percent(50);
  if (is_tidy) {
    const Step destroy{Action::kDestroy, "destroy groups", plan.workers[worker].world_group};
    leaving.insert(leaving.begin(), {{Action::kSynchronize, "finish"}, destroy});
  }
  return insert_somewhere(plan, worker, dice, starts_iteration, leaving);
}

// Disagreements. A rank that leaves the common path may show as a mismatch, a cycle, an absence or an early exit.

const std::vector<std::string>& rules_of_parting() {
  static const std::vector<std::string> rules = {"collective-mismatch", "deadlock", "missing-rank", "dead-rank"};
  return rules;
}

bool use_wrong_size(Plan& plan, int worker, Dice& dice) {
  const auto index = choose_step(plan, worker, dice, &Step::is_collective);
  if (!index) return false;
  Step& step = plan.workers[worker].steps[*index];
  step.messages[0].count += dice.between(1, 64);
  plan.finishes_mismatches = dice.percent(20);
  blame(plan, worker, {"collective-mismatch"});
  allow_tie(plan, parties_to(plan, worker, step), step.iteration);
  return true;
}

bool skip_collective(Plan& plan, int worker, Dice& dice) {
  const auto can_skip = [](const Step& step) { return step.is_collective() || step.action == Action::kReplay; };
  const auto index = choose_step(plan, worker, dice, can_skip);
  if (!index) return false;
  Steps& steps = plan.workers[worker].steps;
  blame(plan, worker, rules_of_parting());
  if (steps[*index].is_collective()) allow_tie(plan, parties_to(plan, worker, steps[*index]), steps[*index].iteration);
  steps.erase(at(steps, *index));
  return true;
}

// try: ... except OutOfMemoryError: continue
bool skip_after_caught_error(Plan& plan, int worker, Dice& dice) {
  const auto can_fail = [](const Step& step) {
    return step.action == Action::kLaunch && step.iteration > 0 && step.label.ends_with("_gemm");
  };
  const auto index = choose_step(plan, worker, dice, can_fail);
  if (!index) return false;
  Steps& steps = plan.workers[worker].steps;
  const int iteration = steps[*index].iteration;
  while (steps[*index].iteration == iteration) steps.erase(at(steps, *index));
  insert(steps, *index, {{Action::kCatch, "skip batch"}});
  blame(plan, worker, rules_of_parting());
  // Its next transfer may meet one of the iteration that it left.
  plan.truth.rules.emplace_back("p2p-mismatch");
  return true;
}

bool add_collective(Plan& plan, int worker, Dice& dice) {
  const auto index = choose_step(plan, worker, dice, &Step::is_collective);
  if (!index) return false;
  Steps& steps = plan.workers[worker].steps;
  const auto message = dice.one_of<Message>({{kAllReduce, 1}, {kAllGather, 16}, {kBroadcast, 32, 0}});
  blame(plan, worker, rules_of_parting());
  allow_tie(plan, parties_to(plan, worker, steps[*index]), steps[*index].iteration);
  insert(steps, *index, {{Action::kCommunicate, "log metric", steps[*index].group, {message}}});
  return true;
}

bool swap_order(Plan& plan, int worker, Dice& dice) {
  const auto first = choose_step(plan, worker, dice, is_blocking);
  if (!first) return false;
  Steps& steps = plan.workers[worker].steps;
  size_t second = *first + 1;
  while (steps[second].action == Action::kLaunch) ++second;
  // Two exchanges of tokens in the wrong order would be a mismatch of sizes instead.
  const bool are_both_exchanges = steps[*first].messages.size() > 1 && steps[second].messages.size() > 1;
  if (!is_blocking(steps[second]) || are_both_exchanges) return false;
  std::vector<int> in_both;
  std::ranges::set_intersection(parties_to(plan, worker, steps[*first]), parties_to(plan, worker, steps[second]),
                                std::back_inserter(in_both));
  blame(plan, worker, {"deadlock", "collective-mismatch"});
  allow_tie(plan, in_both, steps[*first].iteration);
  std::swap(steps[*first], steps[second]);
  return true;
}

bool use_wrong_transfer_size(Plan& plan, int worker, Dice& dice) {
  const auto has_transfers = [](const Step& step) {
    return step.action == Action::kCommunicate && !step.is_collective();
  };
  const auto index = choose_step(plan, worker, dice, has_transfers);
  if (!index) return false;
  Step& step = plan.workers[worker].steps[*index];
  Message& message = step.messages[dice.below(step.messages.size())];
  message.count -= dice.between(1, 32);
  blame(plan, worker, {"p2p-mismatch"});
  plan.truth.is_tie = true;
  plan.truth.also_right = {processes_of(plan, {worker, plan.groups[step.group].workers[message.peer]})};
  return true;
}

bool enter_gloo_alone(Plan& plan, int worker, Dice& dice) {
  const auto index = choose_step(plan, worker, dice, starts_iteration);
  if (!index) return false;
  Worker& culprit = plan.workers[worker];
  blame(plan, worker, {"deadlock", "missing-rank", "collective-mismatch"});
  // Gloo's calls are not recorded, so no history shows whether one rank added this one or the other skipped it.
  allow_tie(plan, plan.groups[culprit.world_group].workers, 0);
  insert(culprit.steps, *index, {{Action::kHostBarrier, "gather object", culprit.world_group}});
  return true;
}

// The machine.

// Returns the index of the step that launches the kernel, or the graph with it.
std::optional<size_t> sabotage_kernel(Plan& plan, int worker, Dice& dice, Sabotage::Kind kind, int milliseconds) {
  const Worker& owner = plan.workers[worker];
  const bool comes_last = dice.percent(60);
  const auto index = choose_step(plan, worker, dice, [&](const Step& step) {
    if (comes_last) return step.label == "optimizer_step" || step.label == "sample_token";
    return step.action == Action::kLaunch || step.action == Action::kReplay;
  });
  if (!index) return std::nullopt;
  const Step& step = owner.steps[*index];
  const std::string kernel = step.action == Action::kReplay ? "forward_gemm" : step.label;
  const int nth = runs_through(owner, *index, [&](const Step& other) { return other.label == kernel; });
  plan.sabotage.push_back({kind, worker, kernel, nth, -1, milliseconds});
  return index;
}

bool hang_kernel(Plan& plan, int worker, Dice& dice) {
  const auto index = sabotage_kernel(plan, worker, dice, Sabotage::Kind::kHang, 0);
  if (!index) return false;
  blame(plan, worker, {"stalled-kernel", "stalled-collective"});
  // If its host goes on to communicate, then it and its peers all wait with a kernel that nobody saw finish.
  const Steps& steps = plan.workers[worker].steps;
  for (size_t next = *index; steps[next].action != Action::kSynchronize; ++next) {
    if (steps[next].action == Action::kCommunicate || steps[next].action == Action::kReplay) plan.truth.is_tie = true;
  }
  if (plan.truth.is_tie) plan.truth.also_right = {{}};
  return true;
}

bool stall_transport(Plan& plan, int worker, Dice& dice) {
  const auto index = choose_step(plan, worker, dice, is_blocking);
  if (!index) return false;
  const auto communicates = [](const Step& step) { return step.action == Action::kCommunicate; };
  const Step chosen = plan.workers[worker].steps[*index];
  const std::vector<int> parties = parties_to(plan, worker, chosen);
  const auto involves_the_parties = [&](int party) {
    return [&, party](const Step& step) {
      return communicates(step) && step.group == chosen.group && parties_to(plan, party, step) == parties;
    };
  };
  const int ordinal = runs_through(plan.workers[worker], *index, involves_the_parties(worker));
  for (const int party : parties) {
    size_t own = 0;
    while (runs_through(plan.workers[party], own, involves_the_parties(party)) < ordinal) ++own;
    plan.sabotage.push_back(
        {Sabotage::Kind::kHang, party, kNcclKernel, runs_through(plan.workers[party], own, communicates)});
  }
  plan.truth.rules = {"stalled-collective"};
  return true;
}

bool break_network(Plan& plan, int worker, Dice& dice) {
  const auto index = choose_step(plan, worker, dice, is_blocking);
  if (!index) return false;
  const int group = plan.workers[worker].steps[*index].group;
  const auto uses_group = [&](const Step& step) { return step.action == Action::kCommunicate && step.group == group; };
  const auto kind = dice.one_of<Sabotage::Kind>({Sabotage::Kind::kSystemError, Sabotage::Kind::kRemoteError});
  plan.sabotage.push_back({kind, worker, kNcclKernel, runs_through(plan.workers[worker], *index, uses_group), group});
  // Somebody has to ask for the error. The rule names the rank that got it, for the sake of its host.
  plan.has_watchdog = true;
  plan.truth.rules = {"network-error"};
  plan.truth.also_right = {{plan.workers[worker].process}};
  return true;
}

// Healthy jobs.

bool leave_alone(Plan& plan, int, Dice&) {
  plan.truth.is_healthy = true;
  return true;
}

bool handle_error(Plan& plan, int worker, Dice& dice) {
  plan.truth.is_healthy = true;
  return insert_somewhere(plan, worker, dice, anywhere, {{Action::kCatch, "retry"}});
}

// The job is read or stopped between two of its steps.
bool cut_while_busy(Plan& plan, int worker, Dice& dice) {
  plan.truth.is_healthy = true;
  const int iteration = plan.first_open_iteration + 1;
  plan.cut_ms = plan.is_real() ? 100 : dice.between(1, 30);
  if (plan.is_real()) {
    for (Step& step : plan.workers[worker].steps) {
      if (step.iteration >= iteration && starts_iteration(step)) step.milliseconds = 400;
    }
  }
  const auto is_the_place = [&](const Step& step) { return step.iteration == iteration && starts_iteration(step); };
  return insert_somewhere(plan, worker, dice, is_the_place, {{Action::kMark, "mark"}});
}

// Returns its length. Most are still open when the job is read or stopped.
int plan_long_wait(Plan& plan, int worker, Dice& dice) {
  plan.truth.is_healthy = true;
  plan.truth.has_open_wait = dice.percent(65);
  const int wait_ms = plan.is_real() ? 6500 : dice.between(6000, 300'000);
  if (!plan.truth.has_open_wait) return wait_ms;
  plan.truth.awaited = {plan.workers[worker].process};
  plan.cut_ms = wait_ms;
  return wait_ms + 60'000;
}

bool save_checkpoint(Plan& plan, int worker, Dice& dice) {
  const Step save{
      .action = Action::kPause, .label = "save checkpoint", .milliseconds = plan_long_wait(plan, worker, dice)};
  return insert_somewhere(plan, worker, dice, starts_iteration, {{Action::kMark, "mark"}, save});
}

bool run_long_kernel(Plan& plan, int worker, Dice& dice) {
  const auto index = sabotage_kernel(plan, worker, dice, Sabotage::Kind::kSlow, plan_long_wait(plan, worker, dice));
  if (index) insert(plan.workers[worker].steps, *index, {{Action::kMark, "mark"}});
  return index.has_value();
}

// The weights add up to 100.
constexpr Plant kPlants[] = {
    {"killed", 6, kill},
    {"crashed", 5, crash},
    {"raised", 6, raise_error},
    {"same-error", 4, raise_everywhere},
    {"stuck", 8, stick},
    {"stuck-before-group", 4, stick_before_group, {.no_recovery = true}},
    {"stuck-before-gloo", 3, stick_before_host_barrier},
    {"left-early", 4, leave_early},
    {"wrong-size", 6, use_wrong_size},
    {"skipped", 5, skip_collective},
    {"skipped-after-error", 3, skip_after_caught_error},
    {"extra", 4, add_collective},
    {"opposite-order", 4, swap_order},
    {"p2p-size", 3, use_wrong_transfer_size, {.transfers = true}},
    {"alone-in-gloo", 2, enter_gloo_alone, {.no_host_barrier = true}},
    {"endless-kernel", 4, hang_kernel},
    {"stuck-transport", 3, stall_transport},
    {"network-error", 4, break_network, {.no_recovery = true}},
    {"healthy", 7, leave_alone},
    {"healthy-caught-error", 2, handle_error},
    {"healthy-busy", 6, cut_while_busy},
    {"healthy-checkpoint", 4, save_checkpoint},
    {"healthy-long-kernel", 3, run_long_kernel},
};

}  // namespace

const Plant& choose_plant(Dice& dice) {
  std::vector<const Plant*> urn;
  for (const Plant& plant : kPlants) urn.insert(urn.end(), plant.weight, &plant);
  return *dice.one_of(urn);
}

void add_failed_attempt(Plan& plan, Dice& dice) {
  Plan failed = plan;
  if (!kill(failed, dice.below(plan.workers.size()), dice)) return;
  plan.failed_attempt = std::move(failed.workers);
  plan.counts_restarts = dice.percent(50);
  plan.features.emplace_back("restart");
}

}  // namespace accuracy
