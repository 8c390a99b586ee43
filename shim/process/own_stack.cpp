#include "shim/process/own_stack.hpp"

#include <sys/mman.h>

#include <csignal>

#include "shim/core/lock.hpp"

extern "C" void gputrace_switch_stack(const void* argument, void (*function)(const void*), void* top);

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

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl gputrace_switch_stack
  .hidden gputrace_switch_stack
  .type gputrace_switch_stack, @function
gputrace_switch_stack:
  .cfi_startproc
  endbr64
  push %rbp
  .cfi_adjust_cfa_offset 8
  .cfi_offset rbp, -16
  mov %rsp, %rbp
  .cfi_def_cfa_register rbp
  mov %rdx, %rsp
  call *%rsi
  leave
  .cfi_def_cfa rsp, 8
  ret
  .cfi_endproc
  .size gputrace_switch_stack, . - gputrace_switch_stack
  .popsection
)");
#else
#error "Port the stack switch: call the function with the stack pointer at `top`, and keep the frames unwindable."
#endif
