// What a rule is, and what it works with. A new rule is a file in this folder and a name in diagnose.cpp.
#pragma once

#include <span>

#include "analyzers/blame/resolver.hpp"
#include "analyzers/blame/time.hpp"
#include "analyzers/describe/ranks.hpp"

namespace gputrace {

// An incident with its process.
struct Failing {
  const Process& process;
  const Incident& incident;
};

// All that a rule may look at. It sees no other rule's findings.
struct Analysis {
  const Job& job;
  const WaitGraph& waits;
  Locator& locator;

  // The incidents that are their traced processes' own: no timeouts, and nothing second-hand.
  std::vector<Failing> own_incidents() const;
  // Likewise of the processes that left no trace, and so have only their messages.
  std::vector<Failing> logged_incidents() const;
  // "train.py:33", or "an unknown place".
  std::string where(const Process& process, Site site) const { return gputrace::where(locator, process, site); }
  // Whether waits have been ended by a timeout, which makes them a hang and not just long.
  bool timed_out(const std::vector<Waiter>& waiters) const;
};

// The latest that is the process's own.
inline const Incident* own_incident(const Process& process) { return process.incident_of(Incident::Kind::kOwn); }

// Makes the finding the explanation of the incident, and gives it that one's culprit and place where it has none.
Finding about(const Failing& failing, Finding finding, int ordinal = kNoDevice);

// Adds what the traceback told and the finding does not yet, and moves a place that is not the user's to the caller's.
void add_traceback(const Analysis& analysis, const Failing& failing, Finding& finding);

// The standstill of all members of a communicator that did not come up, and their failures since it was begun.
Explains everything_on(const Communicator& communicator);

struct Rule {
  std::string_view name;
  // These four are what `gputrace explain` and docs/rules.md show.
  std::string_view meaning;
  std::string_view example;
  std::string_view fix;
  std::string_view data;

  Depth depth;
  bool means_hang = false;         // While its finding holds, ranks wait.
  bool foretells_failure = false;  // So its warning is printed while the job runs.
  // It also reasons from what did not happen, which evidence that starts in the middle of a job cannot show.
  bool needs_history = true;
  bool lists_evidence_of_notes = false;
  bool reads_logs = false;  // Its check can do without a trace. Others may have an entry in printed_errors.cpp.
  // It asks for a fix of the job, but a faulty or ill-configured host gives the same finding. `summary` counts these.
  bool may_be_the_machines = false;
  Findings (*check)(const Analysis&);
};

}  // namespace gputrace
