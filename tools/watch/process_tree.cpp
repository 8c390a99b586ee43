#include "tools/watch/process_tree.hpp"

#include <cerrno>
#include <csignal>

#include "tools/attach/target.hpp"

namespace gputrace {
namespace {

// The same on all processors. The oldest headers that we build with lack them.
constexpr long kPidfdSendSignal = 424, kPidfdOpen = 434;

}  // namespace

ProcessId ProcessId::of(int pid) { return {pid, process_status(pid).value_or(ProcessStatus{}).start}; }

bool ProcessId::is_alive() const {
  const auto status = process_status(pid);
  return status && status->start == start && status->state != 'Z';
}

void ProcessId::signal(int number) const {
  // The descriptor stays with the process that had the pid when it was opened, so the check after it is conclusive.
  const Descriptor handle(static_cast<int>(syscall(kPidfdOpen, pid, 0)));
  if (!is_alive()) return;
  if (handle && (syscall(kPidfdSendSignal, handle.get(), number, nullptr, 0) == 0 || errno == ESRCH)) return;
  // Before Linux 5.3, and in sandboxes that forbid those calls, the check has to do.
  kill(pid, number);
}

ProcessTree::ProcessTree() {
  for (const int pid : numbered_entries("/proc")) {
    const auto status = process_status(pid);
    if (!status) continue;
    starts_[pid] = status->start;
    children_.emplace(status->parent, ProcessId{pid, status->start});
  }
}

std::vector<ProcessId> ProcessTree::family_of(ProcessId root) const {
  const auto listed = starts_.find(root.pid);
  if (listed == starts_.end() || listed->second != root.start) return {};
  std::vector<ProcessId> family{root};
  for (size_t i = 0; i < family.size() && i < starts_.size(); ++i) {
    const ProcessId parent = family[i];
    for (auto [child, end] = children_.equal_range(parent.pid); child != end; ++child) {
      // An older process is the child of an earlier holder of that pid.
      if (child->second.start >= parent.start) family.push_back(child->second);
    }
  }
  return family;
}

}  // namespace gputrace
