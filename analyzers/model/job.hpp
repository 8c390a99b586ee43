// All processes of one attempt of one run, joined into communicators and ranks.
#pragma once

#include <deque>
#include <set>

#include "analyzers/model/process.hpp"

namespace gputrace {

struct Communicator {
  std::vector<const Member*> members;  // Those whose trace is here, by rank.
  int size = 0;                        // Zero if unknown.
  const Communicator* parent = nullptr;

  bool complete() const { return size > 0 && static_cast<int>(members.size()) == size; }
  const Member* member(int rank) const;
};

// What the analyzers need from outside the traces. The tools supply it, since it reads libraries and sources.
class Locator {
 public:
  virtual ~Locator() = default;
  // The innermost frame of the user's own code.
  virtual std::optional<Frame> location(const Process& process, wire::Site site) = 0;
  // Python and native frames, innermost first. `complete` keeps those of frameworks and the interpreter.
  virtual std::vector<Frame> stack(const Process& process, wire::Site site, bool complete) = 0;
  // Empty if it is not available.
  virtual std::string source_line(const Process& process, const Frame& frame) = 0;
};

class Job {
 public:
  explicit Job(std::vector<std::unique_ptr<Process>> processes);

  const Process* process_of_rank(int rank) const;
  // Whether any of its processes worked on this physical GPU.
  bool is_used(const wire::Device& device) const { return used_gpus_.contains(field_text(device.uuid)); }

  std::vector<std::unique_ptr<Process>> processes;  // By rank, then the others.
  std::deque<Communicator> communicators;           // Oldest first.
  int world_size = 0;                               // Zero if the job has no ranks.
  int64_t last_seen_ns = 0;
  bool all_ended = true;

 private:
  void link_families();
  void join_communicators();
  void assign_ranks();

  std::map<int, const Process*> by_rank_;
  std::set<std::string_view> used_gpus_;
};

}  // namespace gputrace
