#include "tracer/arch/stopped_thread.hpp"

#include <elf.h>
#include <linux/futex.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <ucontext.h>

#include <cerrno>
#include <cstring>

#include "tracer/format/text.hpp"

namespace gputrace::arch {
namespace {

// The kernel's own results for a call that it will repeat.
constexpr long kRestart = -512, kRestartUnlessHandled = -514, kRestartWithRest = -516;

// The function returns into glibc's rt_sigreturn stub, which restores everything from this frame.
struct alignas(64) ReturnFrame {
  uint64_t padding;  // A function starts with its stack 8 bytes off a multiple of 16.
  uint64_t return_address;
  ucontext_t context;
  alignas(64) user_fpregs_struct floating_point;
  char text[1024];
};

// False for a 32-bit process too, whose registers are fewer.
bool read(int thread, user_regs_struct& r) {
  iovec place{&r, sizeof r};
  return ptrace(PTRACE_GETREGSET, thread, NT_PRSTATUS, &place) == 0 && place.iov_len == sizeof r;
}

// Resumes at the system call instruction, to make the call again.
void describe_resumption(const user_regs_struct& r, ucontext_t& context) {
  constexpr int kSyscallSize = 2, kNoSuchStackMode = 4;
  const uint64_t saved[] = {r.r8,
                            r.r9,
                            r.r10,
                            r.r11,
                            r.r12,
                            r.r13,
                            r.r14,
                            r.r15,
                            r.rdi,
                            r.rsi,
                            r.rbp,
                            r.rbx,
                            r.rdx,
                            r.orig_rax,
                            r.rcx,
                            r.rsp,
                            r.rip - kSyscallSize,
                            r.eflags,
                            r.cs | r.ss << 48};
  static_assert(std::size(saved) == REG_CSGSFS + 1);
  memcpy(context.uc_mcontext.gregs, saved, sizeof saved);
  // The kernel ignores an invalid signal stack, and so keeps the thread's own.
  context.uc_stack.ss_flags = kNoSuchStackMode;
}

}  // namespace

std::optional<Registers> read_registers(int thread) {
  user_regs_struct r{};
  if (!read(thread, r)) return std::nullopt;
  return Registers{{r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8, r.r9, r.r10, r.r11, r.r12, r.r13,
                    r.r14, r.r15, r.rip}};
}

bool is_older_resumable_wait(long call) { return call == SYS_pause || call == SYS_poll || call == SYS_select; }

void repeat_broken_call(int thread) {
  user_regs_struct r{};
  if (!read(thread, r)) return;
  const auto call = static_cast<long>(r.orig_rax);
  if (call >= 0 && call != SYS_close && static_cast<long>(r.rax) == -EINTR)
    ptrace(PTRACE_POKEUSER, thread, offsetof(user_regs_struct, rax), kRestartUnlessHandled);
}

bool is_in_repeatable_wait(int thread) {
  user_regs_struct r{};
  if (!read(thread, r)) return false;
  const auto result = static_cast<long>(r.rax);
  const bool plain = result == kRestart || result == kRestartUnlessHandled;
  switch (r.orig_rax) {
    case SYS_futex:
      return (r.rsi & FUTEX_CMD_MASK) == FUTEX_WAIT_BITSET && (plain || result == kRestartWithRest);
    case SYS_poll:
      return static_cast<int>(r.rdx) < 0 && result == kRestartWithRest;
    case SYS_clock_nanosleep:
    case SYS_select:
    case SYS_pselect6:
    case SYS_pause:
      return plain;
    default:
      return false;
  }
}

// Nothing that the thread depends on changes before the last step, which is atomic.
bool divert(int pid, int thread, const RemoteCall& call) {
  user_regs_struct r{};
  if (!read(thread, r)) return false;
  constexpr uint64_t kRedZone = 128, kKernelMaskSize = 8, kSoftwareBytes = 48;
  const uint64_t address = (r.rsp - kRedZone - sizeof(ReturnFrame)) & -alignof(ReturnFrame);
  ReturnFrame frame{.return_address = call.sigreturn};
  describe_resumption(r, frame.context);
  if (ptrace(PTRACE_GETFPREGS, thread, 0, &frame.floating_point) != 0 ||
      ptrace(PTRACE_GETSIGMASK, thread, kKernelMaskSize, &frame.context.uc_sigmask) != 0)
    return false;
  // These would announce wider vector registers, which no caller expects to survive a call into libc.
  memset(reinterpret_cast<char*>(&frame.floating_point + 1) - kSoftwareBytes, 0, kSoftwareBytes);
  frame.context.uc_mcontext.fpregs = reinterpret_cast<fpregset_t>(address + offsetof(ReturnFrame, floating_point));
  set_field(frame.text, call.text);
  const iovec local{&frame, sizeof frame}, remote{reinterpret_cast<void*>(address), sizeof frame};
  if (process_vm_writev(pid, &local, 1, &remote, 1, 0) != sizeof frame) return false;
  r.rip = call.function;
  r.rsp = address + offsetof(ReturnFrame, return_address);
  r.rdi = address + offsetof(ReturnFrame, text);
  r.rsi = call.number;
  r.rax = 0;
  r.orig_rax = -1;
  return ptrace(PTRACE_SETREGS, thread, 0, &r) == 0;
}

}  // namespace gputrace::arch
