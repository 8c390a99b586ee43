// One process of the job: what it saw, what it did with NCCL, and how it ended.
#pragma once

#include <map>

#include "tracer/reader/frames.hpp"

namespace gputrace {

using wire::Kind;

inline constexpr int64_t kSecond = 1'000'000'000;

enum class Severity { kError, kWarning, kNote };
enum class Progress : uint8_t { kCalled, kEnqueued, kFinished };

// A collective, send or receive. Small, because a large job has millions.
struct Operation {
  uint64_t sequence;
  uint64_t count;
  int64_t called_ns;
  wire::Site site;
  uint32_t digest;  // Its low half.
  int32_t root;
  wire::Operation kind;
  uint8_t type;
  uint8_t reduction;
  Progress progress;
  uint32_t unfinished;  // Index into Process::unfinished, plus one; zero if it is not there.
};

struct Process;
struct Communicator;

// A process's part in a communicator.
struct Member {
  wire::Communicator record;
  wire::Id id;
  std::vector<Operation> collectives;  // By sequence. The oldest may have been overwritten.
  std::map<std::pair<wire::Operation, int>, std::vector<Operation>> transfers;  // By direction and peer.
  int64_t created_ns = 0;                                                       // When the creating call returned.
  bool stuck_creating = false;                                                  // That call never returned.
  const Process* process = nullptr;
  const Communicator* communicator = nullptr;

  const Operation* collective(uint64_t sequence) const;
};

// An operation that was not seen to finish.
struct Unfinished {
  size_t member;
  Operation operation;
  bool awaited;      // The process found it not ready, or waits for it.
  bool blocks_host;  // A thread is inside a call that needs it.
  wire::Site waiting_site;
  std::vector<size_t> behind;  // Unfinished operations that its stream must get through first.
  wire::Id kernel_ahead;       // The last unfinished kernel that it must wait for, or zero.
  wire::Site kernel_site;
};

// How long before a wrapper's exception another thread's counts as part of the same failure.
inline constexpr int64_t kSiblingWindowNs = 10'000'000'000;

// One occasion on which the process failed, with all the records that belong to it.
struct Incident {
  Severity severity = Severity::kError;
  const Failure* exception = nullptr;  // Where it began, inside any wrappers.
  const Failure* wrapper = nullptr;    // The exception that passed it on, if another did.
  std::vector<const Failure*> causes;
  std::vector<const Failure*> siblings;  // Other threads that failed along with it.
  const Failure* thrown = nullptr;       // The C++ exception behind it, or the abort.
  const Event* call = nullptr;           // The CUDA or NCCL call behind it.
  const Event* noticed_at = nullptr;     // Where a left-over or sticky error came to light.
  bool call_is_certain = true;
  bool second_hand = false;  // It only passes on another's failure, or is a helper's that nobody minded.
  bool relayed = false;      // Its parent failed because of it.
  int64_t time_ns = 0;

  wire::Site site() const;
  std::string_view message() const;
  bool call_returned(int32_t cuda_result) const {
    return call != nullptr && !call->is_nccl() && call->result == cuda_result;
  }
};

enum class State { kRunning, kExited, kKilled, kUnknown };

struct Process {
  // Derives what needs all of the trace's events, then keeps only as many as asked.
  Process(Trace trace, size_t most_calls, size_t most_operations);

  const wire::Identity& identity() const { return trace.header.identity; }
  std::string_view host() const { return field_text(identity().host); }
  const wire::Device* device(int ordinal) const;
  // How many GPUs CUDA showed it, which can be more than `devices` describes.
  int device_count() const;
  std::optional<std::string_view> variable(std::string_view name) const;
  // The first start that succeeded, or else the first that failed.
  const wire::Initialisation* start() const { return started ? &*started : failed_start ? &*failed_start : nullptr; }
  bool used(int ordinal) const {
    return ordinal >= 0 && ordinal < wire::kMaxDevices && (used_devices >> ordinal & 1) != 0;
  }
  bool ended() const { return state == State::kExited || state == State::kKilled; }
  bool succeeded() const { return state == State::kExited && exit_code == 0; }
  bool is_finished(const Event& launch) const;

  Trace trace;
  std::string id;
  bool is_launcher = false;
  std::optional<int> rank;
  State state = State::kUnknown;
  std::optional<int> exit_code;
  std::optional<int> signal;
  std::optional<int> signal_from_parent;
  int64_t last_seen_ns = 0;
  std::optional<int64_t> ended_ns;
  const Process* parent = nullptr;

  std::optional<wire::Initialisation> started;
  std::optional<wire::Initialisation> failed_start;
  std::vector<wire::Device> devices;   // Visible, by ordinal.
  std::vector<wire::Device> physical;  // All that NVML lists, by nvidia-smi index.
  uint64_t used_devices = 0;
  uint64_t collective_count = 0;
  bool lost_operations = false;

  std::vector<Member> members;
  std::vector<Unfinished> unfinished;
  std::map<std::tuple<int, uint64_t, int>, uint64_t> finished_until;  // By stream, in ticks.
  std::vector<Incident> incidents;                                    // Latest first.
};

}  // namespace gputrace
