// A generated job: the program of each GPU's thread, what is wrong with it, how it ends, and what evidence is lost.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "tracer/values/operation_kind.hpp"

namespace accuracy {

using gputrace::OperationKind;

// A job for the real shim is small, runs on one host, and waits for seconds instead of minutes.
enum class Medium { kModel, kReal };

enum class Action {
  kJoin,   // Fetches the group's id from the store, then creates its communicator.
  kSplit,  // Makes the group's communicator from its parent's.
  kDestroy,
  kAbort,  // Asks the group's communicator for its error, then aborts it.
  kLaunch,
  kFlood,        // `number` small launches, which wrap a real ring.
  kCommunicate,  // One collective, or a group of sends and receives.
  kAwait,        // The compute stream waits for the group's oldest asynchronous communication.
  kSynchronize,
  kCapture,  // Of the worker's graph.
  kReplay,
  kPause,
  kHostBarrier,  // In Gloo.
  kCatch,        // Catches an exception, and logs it.
  kMark,         // Starts the clock of `Plan::cut_ms`.
  kStick,        // Stays on the host for good.
  kRaise,        // The process exits `milliseconds` later.
  kSignal,       // Dies of signal `number`.
  kExit,         // With status zero.
};

struct Message {
  OperationKind kind;
  uint64_t count;  // Of floats.
  int peer = -1;   // Or the root, as a rank of the group.
};

struct Step {
  Action action;
  std::string label;  // Steps with one label are on one line of the script. For a launch it names the kernel.
  int group = -1;
  std::vector<Message> messages;
  bool is_async = false;
  int milliseconds = 0;
  int number = 0;
  int iteration = 0;

  bool is_collective() const { return action == Action::kCommunicate && !is_transfer(messages[0].kind); }
};

using Steps = std::vector<Step>;

struct Group {
  std::string name;
  std::vector<int> workers;  // By rank.
  bool has_own_stream = false;
  bool is_patient = false;  // The watchdog neither times it out nor acts on its errors.
  int parent = -1;          // If it is made by a split.

  int size() const { return static_cast<int>(workers.size()); }
  int rank_of(int worker) const { return static_cast<int>(std::ranges::find(workers, worker) - workers.begin()); }
};

// The thread that drives one GPU.
struct Worker {
  int process;
  int device;
  int world_group;  // The group of all workers of its world.
  Steps steps;
  Steps graph;
};

struct ProcessPlan {
  int world;
  int rank;
  int world_size;
  int host;
  std::vector<int> workers;
};

// Something that the machine does to one worker.
struct Sabotage {
  enum class Kind { kHang, kSlow, kSystemError, kRemoteError };

  Kind kind;
  int worker;
  std::string kernel;  // Its label, or kNcclKernel.
  int nth;             // Of the worker's runs of that kernel; for an error, of its communications in `group`.
  int group = -1;
  int milliseconds = 0;

  bool is_error() const { return kind == Kind::kSystemError || kind == Kind::kRemoteError; }
};

inline constexpr const char* kNcclKernel = "nccl";

// What ends a job that does not end by itself or by its launcher.
enum class Ender { kNobody, kWatchdog, kScheduler, kHangTimeout };

struct Losses {
  bool wraps_rings = false;
  bool skews_clocks = false;
  bool is_read_elsewhere = false;  // On a login node, which cannot look at the processes.
  bool hides_launchers = false;    // They are not traced, so nobody records a signal.
  bool kills_all_at_once = false;  // The scheduler sends SIGKILL, to the launchers too.
  std::vector<int> missing_files;  // Processes.
};

// Processes are named by their index in the plan.
struct Truth {
  std::string kind;
  bool is_healthy = false;
  std::vector<std::string> rules;  // That fit the fault.
  std::vector<int> guilty;
  std::vector<std::vector<int>> also_right;  // Other sets of culprits.
  bool is_tie = false;                       // No evidence could tell the guilty from some others.
  bool has_open_wait = false;                // A healthy job is read or stopped during a long wait,
  std::vector<int> awaited;                  // for these.
  std::vector<int> recovered_from;           // These failed, and the job got past it.
};

struct Plan {
  Medium medium = Medium::kModel;
  std::vector<std::string> features;
  std::vector<ProcessPlan> processes;
  std::vector<Worker> workers;
  std::vector<Group> groups;
  std::vector<Sabotage> sabotage;
  int host_count = 1;
  int gpus_per_host = 0;
  int first_open_iteration = 0;  // Faults go from here on. Setup is iteration -1, and the ending is `iterations`.
  int iterations = 0;

  bool has_watchdog = false;
  bool polls_streams = false;  // Instead of blocking in a synchronisation.
  bool connects_lazily = false;
  bool finishes_mismatches = false;
  bool notices_lost_peers = false;  // NCCL reports a remote error when a peer on another host has gone.
  bool launcher_is_tolerant = false;
  bool is_under_run = false;  // `gputrace run` starts each launcher.

  std::vector<Worker> failed_attempt;  // Empty unless the launcher restarted the job.
  bool counts_restarts = false;        // In TORCHELASTIC_RESTART_COUNT.

  Ender ender = Ender::kNobody;
  int patience_ms = 0;       // From the last progress to the ender's move, or to the report.
  int host_patience_ms = 0;  // Gloo's and the store's timeout; zero for none.
  int cut_ms = 0;            // From the mark to the same, in a job that is still making progress.

  Losses losses;
  Truth truth;

  bool is_real() const { return medium == Medium::kReal; }
  int add_group(Group group) {
    groups.push_back(std::move(group));
    return static_cast<int>(groups.size()) - 1;
  }
};

}  // namespace accuracy
