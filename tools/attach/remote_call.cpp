#include "tools/attach/remote_call.hpp"

#include <fmt/core.h>
#include <linux/futex.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <ucontext.h>

#include <algorithm>

#include "tools/attach/address_space.hpp"

#if !defined(__x86_64__)
#error "Port the remote call: the registers of a call, and the kernel's signal frame."
#endif

namespace gputrace {
namespace {

// The function returns into glibc's rt_sigreturn stub, which restores everything from this frame.
struct alignas(64) ReturnFrame {
  uint64_t padding;  // A function starts with its stack 8 bytes off a multiple of 16.
  uint64_t return_address;
  ucontext_t context;
  alignas(64) user_fpregs_struct floating_point;
  char text[1024];
};

bool is_libc(const MappedFile* file) {
  const std::string_view name = file != nullptr ? base_name(file->path) : "";
  return name.starts_with("libc.so") || name.starts_with("libc-2.") || name.starts_with("libpthread");
}

uint64_t find_sigreturn(const Target& target, const RemoteMemory& memory) {
  constexpr std::string_view kStub("\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05", 9);  // mov $15, %rax; syscall
  for (const MappedFile& file : target.files) {
    if (!is_libc(&file) || !file.has_code) continue;
    if (const size_t at = memory.bytes(file.start, file.end - file.start).find(kStub); at != std::string::npos)
      return file.start + at;
  }
  return 0;
}

// A wait for time or for an event, not for a lock, that ends at the same moment if it is issued again.
bool is_in_repeatable_wait(const user_regs_struct& r) {
  constexpr long kRestart = -512, kRestartUnlessHandled = -514, kRestartWithRest = -516;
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

// The loader and the allocator must not be in use further up: so libc may only have started the thread and put it to
// sleep. That also rules out signal handlers and libc's callbacks.
bool holds_no_libc_lock(const AddressSpace& space, const std::vector<uint64_t>& stack) {
  constexpr ptrdiff_t kStartFrames = 3;
  const auto in_libc = [&](uint64_t address) { return is_libc(space.file_at(address - 1)); };
  const auto outside = std::find_if_not(stack.begin(), stack.end(), in_libc);
  const auto start = std::find_if(outside, stack.end(), in_libc);
  if (outside == stack.begin() || start == stack.end() || stack.end() - start > kStartFrames) return false;
  return std::none_of(outside, start, [&](uint64_t address) {
    const MappedFile* file = space.file_at(address - 1);
    return file != nullptr && (base_name(file->path).starts_with("ld-") || contains(base_name(file->path), "malloc"));
  });
}

// Unlike /proc's memory file, this honours guard pages. The main thread's stack grows by itself.
bool has_stack_room(int pid, int thread, uint64_t stack_pointer) {
  std::vector<char> room(128 << 10);
  const iovec local{room.data(), room.size()},
      remote{reinterpret_cast<void*>(stack_pointer - room.size()), room.size()};
  return thread == pid || process_vm_readv(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(room.size());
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

struct Call {
  uint64_t function;
  std::string_view text;
  uint64_t number;
  uint64_t sigreturn;
};

// Nothing that the thread depends on changes before the last step, which is atomic.
bool divert(int pid, int thread, user_regs_struct r, const Call& call) {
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

}  // namespace

bool start_remote_call(const Target& target, uint64_t function, std::string_view text, uint64_t number) {
  const int pid = target.pid;
  const RemoteMemory memory(pid);
  AddressSpace space(target, memory);
  const Call call{function, text, number, find_sigreturn(target, memory)};
  if (!target.is_alive()) return false;
  if (call.sigreturn == 0) throw InputError(fmt::format("process {} does not use a glibc that gputrace knows", pid));
  if (contains(status_field(read_proc(pid, "status"), "x86_Thread_features"), "shstk"))
    throw InputError(fmt::format("process {} has a shadow stack, which forbids borrowing its threads", pid));
  for (const int thread : numbered_entries(proc_path(pid, "task").c_str())) {
    bool started = false;
    const ThreadCapture result = capture_thread(pid, thread, memory, [&](const ThreadCapture& capture) {
      user_regs_struct r{};
      started = capture.interrupted && ptrace(PTRACE_GETREGS, thread, 0, &r) == 0 && is_in_repeatable_wait(r) &&
                has_stack_room(pid, thread, r.rsp) && holds_no_libc_lock(space, space.unwind(thread, capture)) &&
                divert(pid, thread, r, call);
    });
    if (started) return true;
    if (result.refused && thread == pid) throw InputError(explain_refusal(pid));
  }
  return false;
}

}  // namespace gputrace
