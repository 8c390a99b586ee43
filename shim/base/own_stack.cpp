#include "shim/base/own_stack.hpp"

#include <sys/mman.h>

#include <csignal>

#include "shim/base/lock.hpp"
#include "tracer/arch/arch.hpp"

namespace gputrace::shim {

void call_on_own_stack(void (*function)(const void*), const void* argument) {
  constexpr size_t kSize = 256 << 10;
  const Restore keep_errno(errno);
  void* stack = mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
  if (stack == MAP_FAILED) return;
  sigset_t all, before;
  sigfillset(&all);
  // Blocked, these would kill instead of reaching the job's handler, which may be there to deal with them.
  for (const int fault : {SIGSEGV, SIGBUS, SIGSYS}) sigdelset(&all, fault);
  sigprocmask(SIG_BLOCK, &all, &before);
  gputrace_switch_stack(argument, function, static_cast<char*>(stack) + kSize);
  munmap(stack, kSize);
  sigprocmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace gputrace::shim
