// One process of a job: what it saw, what it did, and how it ended.
#pragma once

#include <map>
#include <optional>

#include "analyzers/model/devices.hpp"
#include "analyzers/model/failures.hpp"
#include "analyzers/model/history.hpp"
#include "analyzers/model/host.hpp"
#include "analyzers/model/profile.hpp"
#include "analyzers/model/stacks.hpp"
#include "analyzers/model/waits.hpp"
#include "tracer/values/source_block.hpp"

namespace gputrace {

// What its launcher told it. Helpers inherit all of this, so it is a claim and no more.
struct Declared {
  int rank = -1;  // This and the next two are -1 if unknown.
  int local_rank = -1;
  int world_size = -1;
  uint64_t rendezvous = 0;  // Equal where the address and port are; zero if unknown.
  std::string run;
};

// Something that the evidence of one process cannot show.
struct BlindSpot {
  std::string kind;  // Of the report's gap.
  std::string message;
  bool is_decisive = false;  // It could hide a failure, so that no verdict is clean.
};

// A line of a log, or an entry of a dump.
struct Citation {
  enum class Topic : uint8_t { kKernel, kFailure, kWait, kEnding, kCall };

  Topic topic = Topic::kFailure;
  std::string file;
  uint64_t line = 0;  // Zero in a dump.
  std::string text;
};

// In place of a host's name that no evidence gives.
inline constexpr std::string_view kUnnamedHost = "its host";

// Where the evidence came from, and how far it reaches.
struct Provenance {
  std::string path;
  uint64_t token = 0;             // Tells the importer's input for this process from others with its pid.
  int64_t read_ns = 0;            // When the evidence was taken.
  bool read_on_own_host = false;  // So `read_ns` is by the process's own clock.
  bool is_original = false;       // It is being read where it was made, and is no pack.

  bool is_traced = true;               // Otherwise logs and dumps are all there is.
  bool has_dump = false;               // Of PyTorch's Flight Recorder, so it lived until the dumps were taken.
  bool is_only_its_gpu = false;        // It stands for whoever used a GPU that a kernel log is about.
  bool is_world_size_a_guess = false;  // It is one more than the highest rank that was heard of.
  std::vector<Citation> citations;

  bool shows_calls = true;           // Otherwise a look from outside is all there is.
  bool shows_history = true;         // From the process's start. Otherwise a missing call means nothing.
  bool shows_all_operations = true;  // Otherwise the older ones are missing, though counted.
  bool counts_operations = true;     // Otherwise even the counts are too low.
  bool shows_all_members = true;     // Otherwise long-closed communicators are missing.
  bool counts_caught = false;        // Otherwise a caught exception shows only if its traceback was formatted.
  bool wants_earlier_calls = false;  // The calls that are known start in the middle of work that may be stuck.
  int64_t all_calls_since_ns = 0;
  int64_t all_exceptions_since_ns = 0;
  std::vector<BlindSpot> blind_spots;
};

// A function that a library imports and that no library defines.
struct MissingImport {
  std::string symbol;
  std::string importer;
  Site site;
  bool was_called = false;
};

// What a process did to a child, or saw happen to it.
struct ChildEvent {
  enum class Kind {
    kSignalled,
    kDiedOfSignal,
    kPassedSignalOn,  // The signal came from outside the job.
    kEndedForHang,    // By a timeout of `gputrace run`, as is the next.
    kEndedForStall,
  };

  Kind kind;
  int pid;  // The process's own, if it signalled itself.
  int signal;
  int64_t time_ns;
};

enum class State { kRunning, kExited, kKilled, kUnknown };

// How a process ended, or that it has not.
enum class Fate {
  kRunning,
  kUnknown,  // It is on another host, and has recorded no end.
  kSucceeded,
  kFailed,    // On its own account: a crash, a bad status, or a signal that reached it alone.
  kGaveUp,    // After waiting for other ranks.
  kLostPeer,  // After its connection to another rank broke.
  kStoppedByLauncher,
  kStoppedFromOutside,
  kVanished,  // Killed, and nobody saw how or when.
};

struct Process {
  // An importer fills the fields from here to `sighting`, as far as its evidence goes.
  std::string host;
  uint64_t pid_space = 0;  // Equal where pids can be compared: on one boot of one host, in one container.
  int pid = 0;
  int parent_pid = 0;
  uint64_t incarnation = 0;  // With the pid, the same across an exec.
  int64_t started_ns = 0;
  std::string program;  // The script, or else the executable.
  std::string directory;
  std::map<std::string, std::string, std::less<>> variables;
  Declared declared;
  Provenance provenance;
  Stacks stacks;
  std::map<std::string, std::string, std::less<>> packages;                    // Their versions.
  std::map<std::string, std::vector<SourceBlock>, std::less<>> source_blocks;  // By file, if the evidence holds them.

  State state = State::kUnknown;
  std::optional<int> exit_code;
  std::optional<int> signal;
  int64_t last_seen_ns = 0;
  std::optional<int64_t> ended_ns;
  std::vector<ChildEvent> child_events;
  bool met_memory_killer = false;  // A log says that it, or a child of it, was killed for want of RAM.

  bool is_wrapper = false;  // It is `gputrace run`.
  HostEvidence host_evidence;

  bool called_gpu = false;
  bool forked_after_start = false;
  std::optional<CudaStart> started;
  std::optional<CudaStart> failed_start;
  std::vector<MaskChange> mask_changes;
  std::vector<MissingImport> missing_imports;
  std::vector<Device> devices;   // Visible, by ordinal.
  std::vector<Device> physical;  // All that NVML lists, by nvidia-smi index.
  uint64_t used_devices = 0;     // One bit for each ordinal.
  std::map<uint32_t, Module> modules;
  std::map<uint32_t, Kernel> kernels;
  std::map<uint32_t, std::vector<Call>> graphs;  // The launches in each, as they were captured.
  std::vector<Allocation> allocations;
  std::vector<MemoryState> memory_states;

  std::map<uint16_t, std::string> call_names;
  std::vector<Call> calls;  // Oldest first: the newest ones, those that failed, and the first of each kind.
  std::vector<Exception> exceptions;
  std::vector<Exception> nccl_messages;  // Its last error at each failure.
  uint64_t launch_count = 0;
  uint64_t graph_launch_count = 0;
  uint64_t collective_count = 0;
  std::map<int, int64_t> progress_ns;  // By thread: its last call that was more than a question.

  Steps steps;
  TimeProfile time;
  std::vector<MemoryProfile> memory;  // By ordinal, of the GPUs that it allocated on.
  std::vector<CollectiveSite> collective_sites;
  std::vector<CaughtExceptions> caught;
  std::map<uint16_t, std::string> module_names;
  std::vector<std::string> unreduced_parameters;  // Those that DistributedDataParallel complained of.

  std::vector<Group> groups;
  std::vector<Member> members;
  std::vector<Batch> batches;
  std::vector<Wait> waits;
  std::optional<Sighting> sighting;

  // Set when the job is assembled.
  Meanings meanings;
  const Process* parent = nullptr;
  bool is_launcher = false;
  std::optional<int> rank;
  int world = 0;                // Which of the job's worlds the rank belongs to.
  bool among_worlds = false;    // There are several.
  int64_t clock_offset_ns = 0;  // Add it to compare with other hosts' times.
  std::optional<int> signal_from_parent;
  std::optional<int64_t> signalled_ns;  // When that came.
  std::vector<Incident> incidents;      // Latest first.
  Fate fate = Fate::kUnknown;
  std::optional<int64_t> gave_up_ns;  // When it gave up waiting for other ranks.
  bool was_replaced = false;          // It died, and the others went on without it.

  // "node1:4242"; "rank:3" if a log gives no pid.
  std::string id() const;
  std::optional<std::string> named_host() const { return host != kUnnamedHost ? std::optional(host) : std::nullopt; }
  // For a process known only from a log, this returns its one known GPU whatever the ordinal, since logs often give
  // none.
  const Device* device(int ordinal) const;
  // How many GPUs CUDA showed it, which can be more than `devices` describes.
  int device_count() const;
  std::optional<std::string_view> variable(std::string_view name) const;
  // The first start that succeeded, or else the first that failed.
  const CudaStart* start() const;
  bool used(int ordinal) const { return ordinal >= 0 && ordinal < kMostDevices && (used_devices >> ordinal & 1) != 0; }
  const Member* member(uint32_t id) const;
  // These two give an empty one for an unknown id.
  const Kernel& kernel(uint32_t id) const;
  const Module& module_of(const Call& call) const;
  std::string_view name_of(const Call& call) const;
  int64_t last_progress_ns() const;
  // The latest call that has a place in the program, and is not a watchdog's or NCCL's.
  const Call* last_call() const;

  bool ended() const { return state == State::kExited || state == State::kKilled; }
  bool succeeded() const { return state == State::kExited && exit_code == 0; }
  // The failure of its own that it did not get past, whether or not it has ended yet.
  const Incident* own_failure() const;
  const Incident* incident_of(Incident::Kind kind) const;
};

using Processes = std::vector<const Process*>;

}  // namespace gputrace
