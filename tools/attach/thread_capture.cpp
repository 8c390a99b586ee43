#include "tools/attach/thread_capture.hpp"

#include <fmt/core.h>
#include <sys/ptrace.h>
#include <sys/wait.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "tools/attach/target.hpp"
#include "tools/attach/tracer_process.hpp"
#include "tracer/arch/stopped_thread.hpp"
#include "tracer/inspect/process_status.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kMostStackBytes = 256 << 10;
constexpr int kStoppedByUs = SIGTRAP | PTRACE_EVENT_STOP << 8;

// The kernel resumes these unnoticed after a stop. Others, such as epoll_wait, would fail with EINTR or end early.
bool survives_a_stop(long call) {
  return call == SYS_futex || call == SYS_nanosleep || call == SYS_clock_nanosleep || call == SYS_ppoll ||
         call == SYS_pselect6 || call == SYS_wait4 || call == SYS_waitid || call == SYS_restart_syscall ||
         arch::is_older_resumable_wait(call);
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
  return call ? survives_a_stop(*call) : arch::kCanRepeatCalls;
}

void read_registers(int thread, ThreadCapture& capture) {
  const auto registers = arch::read_registers(thread);
  if (!registers) return;
  capture.registers.assign(std::begin(registers->values), std::end(registers->values));
  capture.program_counter = registers->values[arch::kProgramCounterRegister];
  capture.stack_pointer = registers->values[arch::kStackPointerRegister];
}

// A thread that only waits for a processor will stop, and may need its call repeated. One asleep in a driver may not.
bool may_yet_stop(int thread, Clock::duration waited) {
  if (waited < 500ms) return true;
  const char state = process_status(thread).value_or(ProcessStatus{}).state;
  return waited < 10s && (state == 'R' || state == 't');
}

// The stop is left uncollected, so a signal that caused it is still delivered if gputrace dies now.
std::optional<int> await_stop(int thread) {
  for (const auto start = Clock::now(); may_yet_stop(thread, Clock::now() - start); std::this_thread::sleep_for(20us)) {
    siginfo_t info{};
    if (waitid(P_PID, thread, &info, WSTOPPED | WEXITED | WNOHANG | WNOWAIT | __WALL) != 0) break;
    if (info.si_pid != 0) return info.si_code == CLD_TRAPPED ? std::optional(info.si_status) : std::nullopt;
  }
  return std::nullopt;
}

// Runs under OutlivesGputrace, because a tracer that died between the interrupt and repeat_broken_call would leave the
// job with an EINTR.
std::optional<int> stop_unnoticed(int thread) {
  const OutlivesGputrace outlives;
  ptrace(PTRACE_INTERRUPT, thread, 0, 0);
  const std::optional<int> stop = await_stop(thread);
  // The thread may have entered a call that does not survive a stop just after we looked.
  if (stop == kStoppedByUs) arch::repeat_broken_call(thread);
  return stop;
}

// The order matters: if the memory is still in use afterwards, the pid had not been reused when the thread was found.
bool is_thread_of(int pid, int thread, const RemoteMemory& memory) {
  return access(proc_path(pid, fmt::format("task/{}", thread)).c_str(), F_OK) == 0 &&
         (!memory.is_readable() || memory.is_in_use());
}

// PTRACE_SEIZE sends no signal, so nothing stays stopped when the tracer is gone.
bool copy_during_pause(int pid, int thread, const RemoteMemory& memory, ThreadCapture& capture,
                       const std::function<void()>& copy) {
  if (!is_thread_of(pid, thread, memory)) return false;
  if (ptrace(PTRACE_SEIZE, thread, 0, 0) != 0) {
    capture.refused = errno == EPERM;
    return false;
  }
  // The thread id may have been reused by another process just before PTRACE_SEIZE, so check again. It cannot be reused
  // while seized, and seizing alone does not disturb a thread.
  if (!memory.is_in_use() || !is_thread_of(pid, thread, memory)) return false;
  const auto start = Clock::now();
  const std::optional<int> stop = stop_unnoticed(thread);
  if (!stop) return false;
  capture.interrupted = *stop == kStoppedByUs;
  read_registers(thread, capture);
  copy();
  const long pending_signal = *stop >> 8 == 0 ? *stop : 0;
  capture.paused_ns = std::chrono::nanoseconds(Clock::now() - start).count();
  ptrace(PTRACE_DETACH, thread, 0, pending_signal);
  return true;
}

// The tracer is never the calling thread, because a tracee that never stopped is released only when its tracer exits.
void run_in_tracer_thread(const std::function<void()>& work) {
  // Ctrl-Z must not suspend gputrace while it holds a thread.
  sigset_t suspensions, before;
  sigemptyset(&suspensions);
  for (const int signal : {SIGTSTP, SIGTTIN, SIGTTOU}) sigaddset(&suspensions, signal);
  pthread_sigmask(SIG_BLOCK, &suspensions, &before);
  std::thread(work).join();
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace

ThreadCapture capture_thread(int pid, int thread, const RemoteMemory& memory,
                             const std::function<void(const ThreadCapture&)>& while_still) {
  ThreadCapture capture;
  const auto copy = [&] {
    capture.stack = memory.bytes(capture.stack_pointer, kMostStackBytes);
    while_still(capture);
  };
  bool is_copied = false;
  const auto pause_and_copy = [&] {
    capture.refused = false;
    is_copied = read_blocked_position(pid, thread, capture) && copy_during_pause(pid, thread, memory, capture, copy);
  };
  // Yama lets gputrace trace its own descendants, but they are not descendants of the tracer process, so fall back to a
  // thread.
  if (!run_in_tracer_process(pause_and_copy) || capture.refused) run_in_tracer_thread(pause_and_copy);
  if (!is_copied) copy();
  return capture;
}

}  // namespace gputrace
