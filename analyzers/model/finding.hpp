// What the analysis hands to the renderers.
#pragma once

#include <variant>

#include "analyzers/model/job.hpp"

namespace gputrace {

// Proven means that no other explanation fits the evidence.
enum class Confidence { kProven, kProbable };
enum class Category { kCode, kConfig, kHardware, kNetwork, kUnknown };
// What an operator, or a scheduler, should do about a finding. The last two need evidence from the hardware.
enum class Action { kNone, kFixJob, kRestart, kResetGpu, kDrainNode };

inline Confidence proven_if(bool certain) { return certain ? Confidence::kProven : Confidence::kProbable; }

struct Fact;
using Facts = std::vector<Fact>;

// One field of a finding's `data`.
struct Fact {
  using Value = std::variant<std::monostate, bool, int64_t, std::string, std::vector<int>, std::vector<std::string>,
                             std::vector<Facts>>;

  Fact(std::string name, Value value) : name(std::move(name)), value(std::move(value)) {}
  Fact(std::string name, std::string_view text) : Fact(std::move(name), Value(std::string(text))) {}
  Fact(std::string name, const std::string& text) : Fact(std::move(name), Value(text)) {}
  Fact(std::string name, const char* text) : Fact(std::move(name), std::string_view(text)) {}
  Fact(std::string name, bool flag) : Fact(std::move(name), Value(flag)) {}
  Fact(std::string name, std::integral auto number) : Fact(std::move(name), Value(static_cast<int64_t>(number))) {}
  Fact(std::string name, std::optional<int> number)
      : Fact(std::move(name), number ? Value(int64_t{*number}) : Value()) {}
  Fact(std::string name, const std::optional<std::string>& text)
      : Fact(std::move(name), text ? Value(*text) : Value()) {}

  std::string name;
  Value value;
};

struct Culprit {
  const Process* process;
  int ordinal = kNoDevice;
};

struct Place {
  const Process* process = nullptr;
  Site site;
};

// What a finding accounts for. The resolver drops one that has nothing left to explain.
struct Explains {
  std::vector<const Incident*> incidents;
  Processes standstills;  // Why these stopped: they died, wait, or stay away from where others wait for them.
};

// Something that the evidence cannot show.
struct Gap {
  std::string kind;
  std::vector<int> ranks;
  std::string message;
  bool is_decisive = false;  // With it, finding nothing does not mean that nothing is wrong.
};

struct Finding {
  Severity severity = Severity::kError;
  Confidence confidence = Confidence::kProven;
  Category category = Category::kCode;
  std::string summary;
  std::vector<std::string> evidence;
  std::vector<std::vector<std::string>> table;  // The first row is the heading.
  std::string fix;
  std::optional<Action> action;  // If the rule leaves it out, action_of decides.
  Facts data;
  std::vector<Culprit> culprits;
  Place place;
  std::optional<uint64_t> step;  // If the rule leaves it out: when the incident happened, or the process stopped.
  // One process's finding merges with others' of the same rule, place and key, and is then headed by all their ranks.
  std::optional<std::string> merge_key;
  bool is_alike_anywhere = false;  // It merges with those at other places too.
  Explains explains;
  std::optional<Gap> evidence_lacking;  // Missing evidence, with which the finding could have said more.

  // For an exception that a notebook showed: when, and the text of its cell.
  int64_t shown_ns = 0;
  std::string cell;

  // Set after the rule has returned it.
  std::string_view rule;
  bool may_be_the_machines = false;  // As its rule declares.
  Processes victims;
  std::vector<const Citation*> citations;
  std::optional<Frame> location;
  std::string fingerprint;
  bool suppressed = false;

  Processes culprit_processes() const {
    Processes processes;
    for (const Culprit& culprit : culprits) processes.push_back(culprit.process);
    return processes;
  }
};

// A wait that may yet end calls for nothing. Where nothing shows the job to be at fault, it is worth another try.
inline Action action_of(const Finding& finding) {
  if (finding.action) return *finding.action;
  const bool may_yet_end = finding.severity == Severity::kWarning && !finding.explains.standstills.empty();
  if (finding.severity == Severity::kNote || may_yet_end) return Action::kNone;
  const bool is_the_jobs = finding.category == Category::kCode || finding.category == Category::kConfig;
  return is_the_jobs ? Action::kFixJob : Action::kRestart;
}

inline std::string_view action_name(Action action) {
  constexpr std::string_view kNames[] = {"none", "fix-job", "restart", "reset-gpu", "drain-node"};
  return kNames[static_cast<size_t>(action)];
}

using Findings = std::vector<Finding>;

enum class Ending { kRunning, kSucceeded, kFailed, kHung, kInterrupted, kUnknown };

}  // namespace gputrace
