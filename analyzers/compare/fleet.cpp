#include "analyzers/compare/fleet.hpp"

#include <bit>
#include <cmath>

namespace gputrace {
namespace {

// A machine is named if a healthy fleet of this size would have so bad a one less often than this.
constexpr double kChanceAllowed = 0.05;

// Without an ordinal, a process that worked on one GPU stands for that.
void add_machines(const Process& process, int ordinal, std::set<Machine>& machines) {
  if (!process.named_host()) return;
  machines.insert({process.host});
  if (ordinal == kNoDevice && std::has_single_bit(process.used_devices))
    ordinal = std::countr_zero(process.used_devices);
  if (const Device* device = process.device(ordinal); device != nullptr && !device->uuid.empty())
    machines.insert({process.host, device->uuid});
}

Mishap mishap_of(const Finding& finding, const std::set<Machine>& all_used) {
  const Action action = action_of(finding);
  Mishap mishap{std::string(finding.rule),
                finding.summary,
                finding.fingerprint,
                action,
                finding.category == Category::kHardware,
                action == Action::kRestart || finding.may_be_the_machines};
  for (const Culprit& culprit : finding.culprits) add_machines(*culprit.process, culprit.ordinal, mishap.machines);
  if (finding.culprits.empty()) mishap.machines = all_used;
  return mishap;
}

bool is_gpu(const Machine& machine) { return !machine.gpu.empty(); }

// Whether it points to this machine, and to no other of its kind.
bool singles_out(const Mishap& mishap, const Machine& machine) {
  return mishap.machines.contains(machine) && std::ranges::count(mishap.machines, is_gpu(machine), is_gpu) == 1;
}

// That at least `failures` of `trials` fail, if each does at this rate.
double chance_of(size_t failures, size_t trials, double rate) {
  const auto all = static_cast<double>(trials);
  double chance = 0;
  for (size_t count = failures; count <= trials; ++count) {
    const auto some = static_cast<double>(count);
    chance += std::exp(std::lgamma(all + 1) - std::lgamma(some + 1) - std::lgamma(all - some + 1) +
                       some * std::log(rate) + (all - some) * std::log1p(-rate));
  }
  return chance;
}

class FleetJudge {
 public:
  explicit FleetJudge(const std::vector<Outing>& outings) {
    for (const Outing& outing : outings) {
      by_job_[outing.job].push_back(&outing);
      for (const Machine& machine : outing.machines) by_machine_[machine].push_back(&outing);
      for (const Mishap& mishap : outing.mishaps) unexplained_.push_back({&outing, &mishap});
    }
  }

  // Each step takes away the failures that it explains. A GPU comes before its host, which shares all its failures.
  Fleet judge() {
    for (const bool of_gpus : {true, false}) find_broken_hardware(of_gpus);
    std::erase_if(unexplained_, [](const Failure& failure) { return failure.mishap->is_hardware; });
    find_failing_jobs();
    std::erase_if(unexplained_, [](const Failure& failure) { return !failure.mishap->may_be_the_machines; });
    for (const bool of_gpus : {true, false}) find_unlucky_machines(of_gpus);
    return std::move(fleet_);
  }

 private:
  struct Failure {
    const Outing* outing;
    const Mishap* mishap;
  };
  using Failures = std::vector<Failure>;

  std::map<Machine, Failures> failures_by_machine(bool of_gpus) const {
    std::map<Machine, Failures> found;
    for (const Failure& failure : unexplained_) {
      for (const Machine& machine : failure.mishap->machines) {
        if (is_gpu(machine) == of_gpus && singles_out(*failure.mishap, machine)) found[machine].push_back(failure);
      }
    }
    return found;
  }

  static std::set<std::string_view> jobs_of(const Failures& failures) {
    std::set<std::string_view> jobs;
    for (const Failure& failure : failures) jobs.insert(failure.outing->job);
    return jobs;
  }

  static size_t count_runs(const std::vector<const Outing*>& outings) {
    std::set<std::string_view> runs;
    for (const Outing* outing : outings) runs.insert(outing->run);
    return runs.size();
  }

  void explain(const Failures& failures) {
    std::set<const Mishap*> explained;
    for (const Failure& failure : failures) explained.insert(failure.mishap);
    std::erase_if(unexplained_, [&](const Failure& failure) { return explained.contains(failure.mishap); });
  }

  void name(const Machine& machine, const Failures& failures) {
    FailingMachine failing{machine};
    for (const auto& [outing, mishap] : failures) {
      failing.rules.insert(mishap->rule);
      failing.failed_runs.insert(outing->run);
      failing.failed_jobs.insert(outing->job);
      failing.is_proven |= mishap->is_hardware;
      if (mishap->is_hardware) failing.action = std::max(failing.action, mishap->action);
    }
    failing.run_count = std::max(count_runs(by_machine_[machine]), failing.failed_runs.size());
    fleet_.machines.push_back(std::move(failing));
    explain(failures);
  }

  // Once a machine is known to be broken, its other failures are put down to that too.
  void find_broken_hardware(bool of_gpus) {
    for (auto& [machine, failures] : failures_by_machine(of_gpus)) {
      std::erase_if(failures,
                    [](const Failure& one) { return !one.mishap->is_hardware && !one.mishap->may_be_the_machines; });
      if (std::ranges::any_of(failures, [](const Failure& one) { return one.mishap->is_hardware; }))
        name(machine, failures);
    }
  }

  void find_failing_jobs() {
    std::map<std::pair<std::string_view, std::string_view>, Failures> alike;
    for (const Failure& failure : unexplained_)
      alike[{failure.outing->job, failure.mishap->fingerprint}].push_back(failure);
    for (const auto& [key, failures] : alike) {
      if (!has_moved(failures)) continue;
      FailingJob failing{std::string(key.first), *failures.front().mishap};
      for (const auto& [outing, mishap] : failures) {
        failing.failed_runs.insert(outing->run);
        for (const Machine& machine : mishap->machines) failing.hosts.insert(machine.host);
      }
      failing.run_count = count_runs(by_job_[key.first]);
      if (failing.failed_runs.size() < 2 || 2 * failing.failed_runs.size() < failing.run_count) continue;
      fleet_.jobs.push_back(std::move(failing));
      explain(failures);
    }
  }

  // Whether no machine is in all of them. One host may be all there is, and then it takes no GPU being in all of them.
  bool has_moved(const Failures& failures) const {
    const bool knows_gpus = std::ranges::any_of(failures.front().mishap->machines, is_gpu);
    const bool has_one_host =
        by_machine_.empty() || by_machine_.begin()->first.host == by_machine_.rbegin()->first.host;
    return std::ranges::none_of(failures.front().mishap->machines, [&](const Machine& machine) {
      const bool counts = is_gpu(machine) || !has_one_host || !knows_gpus;
      return counts &&
             std::ranges::all_of(failures, [&](const Failure& one) { return one.mishap->machines.contains(machine); });
    });
  }

  bool succeeds_only_elsewhere(std::string_view job, const Machine& machine) {
    bool has_succeeded = false;
    for (const Outing* outing : by_job_[job]) {
      if (outing->ending != Ending::kSucceeded) continue;
      if (outing->machines.contains(machine)) return false;
      has_succeeded = true;
    }
    return has_succeeded;
  }

  // A trial is one job on one machine, however often it ran there, so that a job that is retried counts once.
  void find_unlucky_machines(bool of_gpus) {
    std::map<Machine, size_t> trials;
    size_t all_trials = 0, all_failed = 0;
    for (const auto& [machine, outings] : by_machine_) {
      if (is_gpu(machine) != of_gpus) continue;
      std::set<std::string_view> jobs;
      for (const Outing* outing : outings) jobs.insert(outing->job);
      all_trials += trials[machine] = jobs.size();
    }
    const std::map<Machine, Failures> by_machine = failures_by_machine(of_gpus);
    for (const auto& [machine, failures] : by_machine) all_failed += jobs_of(failures).size();

    for (const auto& entry : by_machine) {
      const Machine& machine = entry.first;
      const std::set<std::string_view> jobs = jobs_of(entry.second);
      const size_t own_trials = std::max(trials[machine], jobs.size());
      if (jobs.size() < 2 || all_trials <= own_trials || (of_gpus && shares_trouble_with_host(machine))) continue;
      // One failure and one success are added, so that few trials give no extreme rate.
      const double rate_elsewhere = std::min(
          static_cast<double>(all_failed - jobs.size() + 1) / static_cast<double>(all_trials - own_trials + 2), 0.99);
      const double chance = chance_of(jobs.size(), own_trials, rate_elsewhere) * static_cast<double>(trials.size());
      const auto moved_and_succeeded =
          std::ranges::count_if(jobs, [&](std::string_view job) { return succeeds_only_elsewhere(job, machine); });
      const bool mostly_fails = 2 * jobs.size() > own_trials;
      if (chance < kChanceAllowed || (moved_and_succeeded >= 2 && mostly_fails)) name(machine, entry.second);
    }
  }

  // If a good part of its host's failures are not this GPU's, the host is the better suspect.
  bool shares_trouble_with_host(const Machine& gpu) const {
    size_t of_host = 0, of_gpu = 0;
    for (const Failure& failure : unexplained_) {
      of_host += singles_out(*failure.mishap, {gpu.host}) ? 1 : 0;
      of_gpu += singles_out(*failure.mishap, gpu) ? 1 : 0;
    }
    return 3 * of_gpu < 2 * of_host;
  }

  std::map<std::string_view, std::vector<const Outing*>> by_job_;
  std::map<Machine, std::vector<const Outing*>> by_machine_;
  Failures unexplained_;
  Fleet fleet_;
};

}  // namespace

Outing outing_of(std::string run, const Job& job, Ending ending, const Findings& findings) {
  Outing outing{.run = std::move(run), .ending = ending};
  for (const auto& process : job.processes) {
    if (process->is_launcher) continue;
    if (outing.job.empty())
      outing.job = process->program.starts_with('/') ? process->program : process->directory + '/' + process->program;
    add_machines(*process, kNoDevice, outing.machines);
    for (const Device& device : process->devices) {
      if (process->used(device.ordinal)) add_machines(*process, device.ordinal, outing.machines);
    }
  }
  const std::set<Machine> used = outing.machines;
  for (const Finding& finding : findings) {
    // A wait that may yet end is no failure.
    const bool is_cause = &finding == &findings.front() && action_of(finding) != Action::kNone;
    if (!is_cause && finding.category != Category::kHardware) continue;
    const Mishap& mishap = outing.mishaps.emplace_back(mishap_of(finding, used));
    outing.machines.insert(mishap.machines.begin(), mishap.machines.end());
  }
  return outing;
}

Fleet judge_fleet(const std::vector<Outing>& outings) { return FleetJudge(outings).judge(); }

}  // namespace gputrace
