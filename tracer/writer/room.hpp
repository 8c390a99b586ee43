// GPUTRACE_LIMIT: bounds what one run's traces take on one host, and leaves the file system's last space to the job.
#pragma once

#include "tracer/writer/trace_folder.hpp"

namespace gputrace {

struct Room {
  uint64_t bytes;
  bool is_bound_by_limit;  // And not by the file system.
  bool removed_traces;
};

// If there is less room than `wanted`, removes the least useful traces of the run's ended processes until there is.
Room make_room(const TraceFolder& names, int folder, const wire::Identity& own, uint64_t wanted, uint64_t limit);

// Of this host's files that a killed process left half made, those that are at least this old.
void remove_unfinished_files(const TraceFolder& names, int folder, const wire::Identity& own, int64_t age_seconds);

// Lets one process at a time look at a local folder's room and take some. After two seconds it goes on without.
class FolderTurn {
 public:
  explicit FolderTurn(int folder);
  FolderTurn(const FolderTurn&) = delete;
  FolderTurn& operator=(const FolderTurn&) = delete;
  ~FolderTurn();
  explicit operator bool() const { return lock_.has_value(); }

 private:
  int folder_;
  std::optional<Descriptor> lock_;
};

}  // namespace gputrace
