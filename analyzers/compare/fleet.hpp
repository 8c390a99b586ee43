// Tells, over many runs, a machine that fails under different jobs from a job that fails on different machines.
#pragma once

#include <set>

#include "analyzers/model/finding.hpp"

namespace gputrace {

// A host, or with a UUID one of its GPUs.
struct Machine {
  std::string host;
  std::string gpu;

  bool operator==(const Machine&) const = default;
  bool operator<(const Machine& other) const { return std::tie(host, gpu) < std::tie(other.host, other.gpu); }
};

// A finding, without the job that it points into.
struct Mishap {
  std::string rule;
  std::string summary;
  std::string fingerprint;
  Action action = Action::kNone;
  bool is_hardware = false;
  bool may_be_the_machines = false;
  std::set<Machine> machines;  // The culprits' hosts, and their GPUs as far as those are known.
};

// One attempt of one run.
struct Outing {
  std::string run;
  std::string job;  // Equal for runs of one program from one folder.
  Ending ending = Ending::kUnknown;
  std::set<Machine> machines;   // The hosts and GPUs that it used.
  std::vector<Mishap> mishaps;  // Its first problem, and whatever else was found about hardware.
};

Outing outing_of(std::string run, const Job& job, Ending ending, const Findings& findings);

struct FailingMachine {
  Machine machine;
  bool is_proven = false;  // By evidence from the hardware. Otherwise it only fails too often for chance.
  Action action = Action::kNone;
  std::set<std::string> rules;
  std::set<std::string> failed_runs;
  std::set<std::string> failed_jobs;
  size_t run_count = 0;
};

struct FailingJob {
  std::string job;
  Mishap mishap;
  std::set<std::string> failed_runs;
  std::set<std::string> hosts;
  size_t run_count = 0;
};

struct Fleet {
  std::vector<FailingMachine> machines;  // The surest first.
  std::vector<FailingJob> jobs;
};

Fleet judge_fleet(const std::vector<Outing>& outings);

}  // namespace gputrace
