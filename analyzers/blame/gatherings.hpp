// Matches what the processes have in flight, and are waiting in, with what the others have called.
#pragma once

#include <deque>
#include <unordered_map>

#include "analyzers/model/gathering.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

// Whether an operation has to wait for the other side.
enum class Need {
  kCertain,
  kPossible,  // The data may fit in NCCL's buffers.
  kUnlikely,  // The data fits in NCCL's buffers, as far as the evidence shows.
};

// A member that has not made the call. If `member` is null, the process is only a candidate for the missing one.
struct Absence {
  const Process* process;
  const Member* member = nullptr;
  bool came_too_late = false;  // It made the call, but only after another rank had timed out.
};

class Gatherings {
 public:
  struct Entry {
    Gathering gathering;
    std::vector<Absence> absences;
    // Members that made the call and then ended by themselves, and so may never have done their part.
    Processes dropped_out;
  };
  struct Requirement {
    Entry* entry;
    Need need;
  };

  explicit Gatherings(const Job& job);

  // Empty if the other ranks' evidence shows that all of the batch's operations have met their partners.
  const std::vector<Requirement>& of(const Batch& batch) const { return of_batches_.at(&batch); }
  const std::vector<Requirement>& of(const Wait& wait) const { return of_waits_.at(&wait); }

  std::deque<Entry> entries;

 private:
  using Key = std::tuple<Gathering::Kind, const void*, int, int, uint64_t>;

  Entry& join(const Key& key, const Communicator* communicator, const Gathering::Party& party);
  std::optional<Requirement> add_operation(const Process& process, const Batch& batch, const Batch::Item& item);
  std::vector<Requirement> add_wait(const Process& process, const Wait& wait);
  std::optional<Requirement> add_peer_kernel(const Process& process, const Wait& wait);
  uint64_t settled_until(const Communicator& communicator);

  void find_absent(const Key& key, Entry& entry) const;
  void check_member(const Member& member, const Operation* operation, bool has_called, Entry& entry) const;
  void find_absent_from_creation(Entry& entry) const;

  const Job& job_;
  std::map<Key, Entry*> by_key_;
  std::unordered_map<const Batch*, std::vector<Requirement>> of_batches_;
  std::unordered_map<const Wait*, std::vector<Requirement>> of_waits_;
  std::unordered_map<const Communicator*, uint64_t> settled_until_;
  std::map<std::pair<int, std::string_view>, uint64_t> fewest_launches_;  // By world and kernel, among idle ranks.
};

// Whether the process ended or failed by itself. If so, its own waits no longer explain its absence.
bool is_gone(const Process& process);

// Whether a signal or a debugger has stopped the process. If so, its own waits do not explain its absence either.
inline bool is_stopped(const Process& process) { return process.sighting && process.sighting->is_stopped; }

}  // namespace gputrace
