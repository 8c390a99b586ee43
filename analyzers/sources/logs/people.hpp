// Who is who in the logs. One process may speak as "[rank5]", as "node1:123:456", and without any name.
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
  bool met_memory_killer = false;          // Somebody in the job.
  bool has_one_unnamed_group = true;       // The watchdog's lines that name none can all be of the default group.
  const PrintedError* doubtful = nullptr;  // The last traceback that may have been caught.
};

People identify_people(const Logs& logs);

// Whether it belongs to the stream's last attempt, and that did not succeed.
inline bool is_current(const Stream& stream, const Said& said) {
  return said.line >= stream.attempt_line && !stream.has_succeeded;
}

// Whether it is only what a job says while its scheduler ends it.
bool follows_stop(const Logs& logs, const Said& said);

// "node1" and "node1.example.org" are.
bool are_one_host(std::string_view one, std::string_view other);

}  // namespace gputrace
