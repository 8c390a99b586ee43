#include "tracer/arch/stopped_thread.hpp"

#include <elf.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>

#include <algorithm>

namespace gputrace::arch {

std::optional<Registers> read_registers(int thread) {
  user_regs_struct all{};
  iovec place{&all, sizeof all};
  // A 32-bit process has fewer.
  if (ptrace(PTRACE_GETREGSET, thread, NT_PRSTATUS, &place) != 0 || place.iov_len != sizeof all) return std::nullopt;
  Registers registers{};
  std::ranges::copy(all.regs, registers.values);
  registers.values[kStackPointerRegister] = all.sp;
  registers.values[kProgramCounterRegister] = all.pc;
  return registers;
}

bool is_older_resumable_wait(long /*call*/) { return false; }

// The call's result has replaced its first argument, which ptrace cannot read back.
void repeat_broken_call(int /*thread*/) {}

bool is_in_repeatable_wait(int /*thread*/) { return false; }

bool divert(int /*pid*/, int /*thread*/, const RemoteCall& /*call*/) { return false; }

}  // namespace gputrace::arch
