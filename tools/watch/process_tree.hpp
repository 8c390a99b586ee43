// This host's processes and their descendants, safe against pids that are used again.
#pragma once

#include <cstdint>
#include <map>
#include <vector>

namespace gputrace {

struct ProcessId {
  // Of a process that cannot end unnoticed meanwhile, such as a child that has not been waited for.
  static ProcessId of(int pid);

  // A zombie is not.
  bool is_alive() const;
  // Does nothing if the process has gone.
  void signal(int number) const;

  // clang-tidy 14 takes the generated comparison with 0 for a null pointer.
  auto operator<=>(const ProcessId&) const = default;  // NOLINT(modernize-use-nullptr)

  int pid;
  uint64_t start;  // In clock ticks since boot.
};

// As they were when it was made.
class ProcessTree {
 public:
  ProcessTree();
  // The root, and then its descendants. Empty if the root had gone.
  std::vector<ProcessId> family_of(ProcessId root) const;

 private:
  std::map<int, uint64_t> starts_;
  std::multimap<int, ProcessId> children_;
};

}  // namespace gputrace
