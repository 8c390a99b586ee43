// All that happened in one run of a plan, in virtual time. It knows more than any trace does.
#pragma once

#include <map>
#include <optional>

#include "tests/accuracy/generator/plan.hpp"

namespace accuracy {

using Time = int64_t;  // Nanoseconds. Zero means never.

inline constexpr Time kMillisecond = 1'000'000;
inline constexpr Time kStartTime = 1'800'000'000'000 * kMillisecond;

// A kernel, or the NCCL kernel of one communication. It is named by its index among its worker's.
struct Task {
  const Step* step;
  const Step* replay;  // Null unless it is part of a graph.
  int stream;          // kComputeStream, or the group whose stream it is.
  std::vector<int> after;
  Time called = 0;
  Time enqueued = 0;  // Later than the call if NCCL had to connect first.
  Time started = 0;
  Time ends = 0;
  bool is_done = false;
  bool was_seen_done = false;  // By a wait or a poll of its own process.
  const Sabotage* sabotage = nullptr;
  std::vector<size_t> turns;  // Of each message: in its group, or on its channel.

  bool communicates() const { return step->action == Action::kCommunicate; }
};

inline constexpr int kComputeStream = -1;

// A step that a host began.
struct Visit {
  const Step* step;
  Time began = 0;
  Time ended = 0;
  bool is_in_store = false;  // A join that has not got its id yet.
  int task = -1;             // The first that it made.
  std::vector<int> awaited;  // The tasks that a synchronisation or a teardown waits for.
};

struct Membership {
  const Step* step;
  Time began = 0;
  Time created = 0;
  Time closed = 0;
  bool was_aborted = false;
  int error = 0;  // NCCL's result.
  Time error_seen = 0;
};

struct WorkerHistory {
  std::vector<Visit> visits;
  std::vector<Task> tasks;
  std::map<int, Membership> memberships;  // By group.
  std::vector<int> watched;               // The tasks that the watchdog still polls.
};

struct Mishap {
  enum class Kind { kCaught, kRaised, kHostTimeout, kHostLostPeer, kWatchdogTimeout, kWatchdogError, kAbort };

  Kind kind;
  int worker;
  const Step* step;
  Time time;
};

struct ProcessHistory {
  Time started = 0;
  Time ended = 0;
  std::optional<int> exit_code;
  std::optional<int> signal;
  Time signalled = 0;  // By its launcher.
  Time reaped = 0;
  std::vector<Mishap> mishaps;
};

// There is one for each world on each host.
struct LauncherHistory {
  int world;
  int host;
  std::vector<int> processes;
  Time ended = 0;
  Time stopped = 0;  // By the plan's ender.
  bool saw_failure = false;
};

struct History {
  std::vector<WorkerHistory> workers;
  std::vector<ProcessHistory> processes;
  std::vector<LauncherHistory> launchers;
  Time read = 0;  // When the report is made.
};

}  // namespace accuracy
