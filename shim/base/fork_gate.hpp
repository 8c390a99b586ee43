// Keeps a fork from happening while another thread is inside dl_iterate_phdr on the shim's behalf. glibc would leave
// that lock held in the child, whose next dlopen would never return.
#pragma once

namespace gputrace::shim {

class NoFork {
 public:
  NoFork();
  NoFork(const NoFork&) = delete;
  NoFork& operator=(const NoFork&) = delete;
  ~NoFork();
};

// For pthread_atfork. Like a Holding, each side gives up rather than deadlock.
void close_fork_gate();
void open_fork_gate_in_parent();
void open_fork_gate_in_child();

}  // namespace gputrace::shim
