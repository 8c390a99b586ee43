#include "tools/attach/thread_capture.hpp"

#include <elf.h>
#include <fmt/core.h>
#include <sys/ptrace.h>
#include <sys/uio.h>
#include <sys/user.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "tools/attach/target.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kMostStackBytes = 256 << 10;

// The kernel resumes these unnoticed after a stop. Others, such as epoll_wait, would fail with EINTR or end early.
bool survives_a_stop(long call) {
#if defined(__x86_64__)
  if (call == SYS_pause || call == SYS_poll || call == SYS_select) return true;
#endif
  return call == SYS_futex || call == SYS_nanosleep || call == SYS_clock_nanosleep || call == SYS_ppoll ||
         call == SYS_pselect6 || call == SYS_wait4 || call == SYS_waitid || call == SYS_restart_syscall;
}

// Of a blocked thread, /proc tells "NUMBER ARGUMENTS... SP PC". Returns whether the thread may be stopped.
bool read_blocked_position(int pid, int thread, ThreadCapture& capture) {
  const std::string text = read_proc(pid, fmt::format("task/{}/syscall", thread));
  std::string_view words = slice(text, 0, text.find('\n'));
  const auto call = parse_integer<long>(take_until(words, ' '));
  while (call && !words.empty()) {
    const uint64_t word = parse_integer<uint64_t>(slice(take_until(words, ' '), 2), 16).value_or(0);
    capture.stack_pointer = std::exchange(capture.program_counter, word);
  }
  return !call || survives_a_stop(*call);
}

void read_registers(int thread, ThreadCapture& capture) {
  user_regs_struct r{};
  iovec place{&r, sizeof r};
  if (ptrace(PTRACE_GETREGSET, thread, NT_PRSTATUS, &place) != 0 || place.iov_len != sizeof r) return;
#if defined(__x86_64__)
  capture.registers = {r.rax, r.rdx, r.rcx, r.rbx, r.rsi, r.rdi, r.rbp, r.rsp, r.r8,
                       r.r9,  r.r10, r.r11, r.r12, r.r13, r.r14, r.r15, r.rip};
  capture.program_counter = r.rip;
  // It entered a call that does not survive a stop just as we looked. Have the kernel repeat the call, unless a
  // signal handler runs first.
  constexpr long kRestartUnlessHandled = -514;
  const auto call = static_cast<long>(r.orig_rax);
  if (capture.interrupted && call >= 0 && call != SYS_close && static_cast<long>(r.rax) == -EINTR)
    ptrace(PTRACE_POKEUSER, thread, offsetof(user_regs_struct, rax), kRestartUnlessHandled);
#elif defined(__aarch64__)
  capture.registers.assign(std::begin(r.regs), std::end(r.regs));
  capture.registers.push_back(r.sp);
  capture.program_counter = r.pc;
#endif
  capture.stack_pointer = capture.registers[kStackPointerRegister];
}

// The stop is left uncollected, so a signal that caused it is still delivered if gputrace dies now.
std::optional<int> await_stop(int thread) {
  for (const auto deadline = Clock::now() + 500ms; Clock::now() < deadline; std::this_thread::sleep_for(20us)) {
    siginfo_t info{};
    if (waitid(P_PID, thread, &info, WSTOPPED | WEXITED | WNOHANG | WNOWAIT | __WALL) != 0) break;
    if (info.si_pid != 0) return info.si_code == CLD_TRAPPED ? std::optional(info.si_status) : std::nullopt;
  }
  return std::nullopt;
}

// PTRACE_SEIZE sends no signal, so nothing stays stopped when the tracer is gone.
bool copy_during_pause(int thread, ThreadCapture& capture, const std::function<void()>& copy) {
  if (ptrace(PTRACE_SEIZE, thread, 0, 0) != 0) {
    capture.refused = errno == EPERM;
    return false;
  }
  const auto start = Clock::now();
  ptrace(PTRACE_INTERRUPT, thread, 0, 0);
  const std::optional<int> stop = await_stop(thread);
  if (!stop) return false;
  capture.interrupted = *stop == (SIGTRAP | PTRACE_EVENT_STOP << 8);
  read_registers(thread, capture);
  copy();
  const long pending_signal = *stop >> 8 == 0 ? *stop : 0;
  capture.paused_ns = std::chrono::nanoseconds(Clock::now() - start).count();
  ptrace(PTRACE_DETACH, thread, 0, pending_signal);
  return true;
}

}  // namespace

ThreadCapture capture_thread(int pid, int thread, const RemoteMemory& memory,
                             const std::function<void(const ThreadCapture&)>& while_still) {
  ThreadCapture capture;
  const auto copy = [&] {
    capture.stack = memory.bytes(capture.stack_pointer, kMostStackBytes);
    while_still(capture);
  };
  // Ctrl-Z must not suspend gputrace while it holds a thread.
  sigset_t suspensions, before;
  sigemptyset(&suspensions);
  for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU}) sigaddset(&suspensions, signal);
  pthread_sigmask(SIG_BLOCK, &suspensions, &before);
  // The tracer is a thread of its own, because only its end releases a tracee that never stopped.
  std::thread([&] {
    if (!read_blocked_position(pid, thread, capture) || !copy_during_pause(thread, capture, copy)) copy();
  }).join();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
  return capture;
}

}  // namespace gputrace
