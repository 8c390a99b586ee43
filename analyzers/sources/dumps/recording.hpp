// What PyTorch reports of one rank's collectives: the latest ones in a Flight Recorder dump, or one in a watchdog's
// lines.
#pragma once

#include <mutex>

#include "analyzers/model/process.hpp"

namespace gputrace {

struct Recording {
  struct Status {
    int64_t enqueued;
    int64_t completed;
  };
  struct Group {
    std::string name;  // Equal on all members.
    std::string description;
    std::string backend;                            // Empty if the rank has no entry on it.
    std::shared_ptr<const std::vector<int>> ranks;  // Null if unknown.
    int own_rank = -1;                              // Within the group, where `ranks` does not give it.
    int64_t local_id = -1;                          // The key of its status.

    bool is_default() const { return name == "0" || description == "default_pg"; }
  };
  struct Entry {
    Operation operation;  // A transfer's sequence is the number of collectives before it.
    uint32_t group = 0;
    bool is_understood = true;     // If false, the entry is only counted.
    bool joins_previous = false;   // It was coalesced with the previous entry.
    bool is_only_retired = false;  // It was not seen to complete, but PyTorch no longer watches it.
    int64_t record = 0;
    int64_t timeout_ns = 0;
  };

  std::string path;
  int rank = -1;
  bool is_dump = true;
  bool is_whole = false;  // No entry is missing since the rank's start.
  int64_t written_ns = 0;
  std::string nccl_version;
  std::vector<Group> groups;
  std::map<int64_t, Status> statuses;
  std::vector<Entry> entries;  // Oldest first.
  Stacks stacks;

  int64_t last_call_ns() const { return entries.empty() ? 0 : entries.back().operation.called_ns; }
  // Zero if unknown.
  int world_size() const {
    for (const Group& group : groups) {
      if (group.is_default() && group.ranks) return static_cast<int>(group.ranks->size());
    }
    return 0;
  }
};

// Every dump lists its groups' ranks, and a large job's lists are long. So each is kept once.
class RankLists {
 public:
  // Of "[0, 1]". Null for an empty or damaged list.
  std::shared_ptr<const std::vector<int>> of(std::string_view text);

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<const std::vector<int>>, std::less<>> known_;
};

// Reads a pickle or JSON. The rank is the last number in the file's name. Throws InputError.
Recording read_dump(const std::string& path, std::string_view bytes, RankLists& lists);

// Jobs that share a home folder overwrite each other's dumps. Removes the dumps that are not from the same job as the
// newest, and returns their names.
std::vector<std::string> remove_left_overs(std::vector<Recording>& dumps);

}  // namespace gputrace
