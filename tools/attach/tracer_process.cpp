#include "tools/attach/tracer_process.hpp"

#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <exception>

namespace gputrace {
namespace {

constexpr size_t kStackBytes = 8 << 20;

struct Task {
  const std::function<void()>& work;
  int parent;
  std::exception_ptr failure;
};

// The tracer process uses the thread-local storage of the thread that waits for it.
thread_local Task* running_task = nullptr;

void die_with_parent() {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != running_task->parent) _exit(0);
}

int perform_task(void*) {
  die_with_parent();
  // A shell kills a whole process group.
  setpgid(0, 0);
  try {
    running_task->work();
  } catch (...) {
    running_task->failure = std::current_exception();
  }
  return 0;
}

}  // namespace

bool run_in_tracer_process(const std::function<void()>& work) {
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return false;
  Task task{work, getpid()};
  sigset_t all, before;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, &before);
  running_task = &task;
  const int child =
      clone(perform_task, static_cast<char*>(stack) + kStackBytes, CLONE_VM | CLONE_VFORK | CLONE_FILES, nullptr);
  running_task = nullptr;
  // The child's tracees are released only once it has fully exited.
  int status = 0;
  if (child > 0) waitpid(child, &status, __WCLONE);
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  munmap(stack, kStackBytes);
  // The child shares our memory, and if it was killed it may have left that in any state.
  if (WIFSIGNALED(status)) std::abort();
  if (task.failure) std::rethrow_exception(task.failure);
  return child > 0;
}

OutlivesGputrace::OutlivesGputrace() {
  if (running_task != nullptr) prctl(PR_SET_PDEATHSIG, 0);
}

OutlivesGputrace::~OutlivesGputrace() {
  if (running_task != nullptr) die_with_parent();
}

}  // namespace gputrace
