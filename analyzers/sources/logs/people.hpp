// Works out which lines belong to which process. One process may print as "[rank5]", as "node1:123:456", and without
// any prefix.
#pragma once

#include "analyzers/sources/logs/log.hpp"

namespace gputrace {

// An exception, after those that led to it or that it quotes.
using ErrorChain = std::vector<const PrintedError*>;

struct Person {
  int rank = -1;
  int pid = 0;
  std::string host;
  std::vector<const Voice*> voices;
  std::optional<WorkerEnd> end;
  ErrorChain fatal_error;
};

struct People {
  std::deque<Person> all;
  bool has_failure = false;                // A launcher, a watchdog or PyTorch's hook says so.
  bool met_memory_killer = false;          // The OOM killer ended some process of the job.
  bool has_one_unnamed_group = true;       // All watchdog lines that name no group can be about the default group.
  const PrintedError* doubtful = nullptr;  // The last traceback that may have been caught.
};

People identify_people(const Logs& logs);

// Whether the line belongs to the stream's last attempt, and that attempt did not succeed.
inline bool is_current(const Stream& stream, const Said& said) {
  return said.line >= stream.attempt_line && !stream.has_succeeded;
}

// Whether the line was printed while the scheduler was ending the job.
bool follows_stop(const Logs& logs, const Said& said);

// Treats "node1" and "node1.example.org" as the same host.
bool are_one_host(std::string_view one, std::string_view other);

}  // namespace gputrace
