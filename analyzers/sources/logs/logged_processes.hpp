// Turns each Person found in the logs into a Process.
#pragma once

#include "analyzers/sources/dumps/recording.hpp"
#include "analyzers/sources/logs/people.hpp"

namespace gputrace {

// Creates a process of which there is no trace.
std::unique_ptr<Process> untraced_process(int rank);

struct LoggedProcess {
  std::unique_ptr<Process> process;
  std::optional<Recording> recording;  // From its watchdog's lines.
  std::optional<Wait> wait;            // A wait that timed out, if no line says what it was for.
  std::vector<Member> logged_members;  // From NCCL's lines.
};

// `shift_ns` is added to all times.
std::vector<LoggedProcess> logged_processes(const Logs& logs, const People& people, int64_t shift_ns);

}  // namespace gputrace
