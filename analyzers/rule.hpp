// What a rule is, and what it works with. A new rule is a file in rules/ and a line in diagnose.cpp.
#pragma once

#include <set>

#include "analyzers/describe/calls.hpp"
#include "analyzers/finding.hpp"
#include "analyzers/model/waits.hpp"
#include "tracer/format/results.hpp"

namespace gputrace {

class Diagnosis;

// The texts are what `gputrace explain` and docs/rules.md show.
struct Rule {
  std::string_view name;
  std::string_view meaning;
  std::string_view example;
  std::string_view fix;
  std::string_view data;
  void (*check)(Diagnosis&);
};

struct OpenIncident {
  const Process& process;
  const Incident& incident;
};

// Rules run from causes to symptoms. Each claims the incidents that it explains, so later ones do not repeat them.
class Diagnosis {
 public:
  Diagnosis(const Job& job, Locator& locator) : job(job), locator(locator), waits(find_waits(job)) {}

  std::vector<OpenIncident> open_incidents() const;
  const Incident* open_incident(const Process& process) const;
  void claim(const Incident& incident) { claimed_.insert(&incident); }
  bool is_claimed(const Incident& incident) const { return claimed_.contains(&incident); }

  void report(Finding finding);
  // Takes the finding's severity, culprit and place from the incident, where it has none, and claims that.
  void report(const OpenIncident& open, Finding finding, int ordinal = wire::kNoDevice);
  // Notes that a finding explains the process's wait, and with it any timeout that ended the wait.
  void account_for(const Process& process);
  bool has_found(std::string_view rule) const;
  // The error that already blames this process, if any.
  Finding* error_blaming(const Process& process);

  // "train.py:33", or "an unknown place".
  std::string where(const Process& process, wire::Site site) const;

  const Job& job;
  Locator& locator;
  const std::vector<Wait> waits;
  std::vector<Finding> findings;
  const Rule* current_rule = nullptr;
  // A finding says why these wait.
  std::set<const Process*> accounted_for;

 private:
  std::set<const Incident*> claimed_;
};

// "train.py:33", relative to the process's working folder.
std::string short_location(const Process& process, const Frame& frame);

inline Confidence proven_if(bool certain) { return certain ? Confidence::kProven : Confidence::kProbable; }

}  // namespace gputrace
