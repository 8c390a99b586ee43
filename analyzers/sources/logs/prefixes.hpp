// What launchers, schedulers and collectors put in front of a line, and what that says of who wrote it.
#pragma once

#include <string>
#include <tuple>

namespace gputrace {

// All that one file holds from one host or task. Text is a string_view while a line is read.
template <class Text>
struct OriginOf {
  Text label;     // A host, pod or file, as pdsh, kubectl or grep name it.
  int task = -1;  // Of srun or mpirun.

  bool operator<(const OriginOf& other) const { return std::tie(label, task) < std::tie(other.label, other.task); }
};

// What a line's prefixes say about the process that printed it.
template <class Text>
struct SpeakerOf {
  int rank = -1;
  int local_rank = -1;
  int pid = 0;
  Text host;

  bool operator<(const SpeakerOf& other) const {
    return std::tie(rank, local_rank, pid, host) < std::tie(other.rank, other.local_rank, other.pid, other.host);
  }
};

struct Prefixed {
  OriginOf<std::string_view> origin;
  SpeakerOf<std::string_view> speaker;
  int device = -1;
  bool is_from_hook = false;  // PyTorch's hook for uncaught exceptions printed it.
  std::string_view text;      // The rest, with its indentation.
};

Prefixed split_prefixes(std::string_view line);

// Where a second rank's output begins within the line, or the line's size if there is none.
size_t end_of_first_rank(std::string_view line);

}  // namespace gputrace
