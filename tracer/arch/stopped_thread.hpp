// The registers of another process's thread, which `gputrace attach` has stopped with ptrace.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace gputrace::arch {

#if defined(__x86_64__)
// In DWARF's numbering, which libunwind shares.
inline constexpr int kStackPointerRegister = 7, kProgramCounterRegister = 16, kRegisterCount = 17;
// glibc's stub that returns from a signal handler: mov $15, %rax; syscall
inline constexpr std::string_view kSigreturnCode("\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05", 9);
// The line of /proc/PID/status that lists a shadow stack, and the word for it.
inline constexpr std::string_view kThreadFeatures = "x86_Thread_features", kShadowStack = "shstk";
// Whether divert() has been written for this processor.
inline constexpr bool kCanDivert = true;
// Whether repeat_broken_call() can. If not, stopping a thread that runs might make its next system call fail.
inline constexpr bool kCanRepeatCalls = true;

#elif defined(__aarch64__)

inline constexpr int kStackPointerRegister = 31, kProgramCounterRegister = 32, kRegisterCount = 33;
inline constexpr std::string_view kSigreturnCode, kThreadFeatures, kShadowStack;
inline constexpr bool kCanDivert = false, kCanRepeatCalls = false;

#endif

struct Registers {
  uint64_t values[kRegisterCount];
};
std::optional<Registers> read_registers(int thread);

// Waits like futex and ppoll, which the kernel resumes unnoticed after a stop, but which newer processors lack.
bool is_older_resumable_wait(long call);

// If the stop made a system call fail with EINTR, has the kernel repeat it, unless a signal handler runs first.
void repeat_broken_call(int thread);

// A wait for time or for an event, not for a lock, that ends at the same moment if it is issued again.
bool is_in_repeatable_wait(int thread);

struct RemoteCall {
  uint64_t function;
  std::string_view text;
  uint64_t number;
  uint64_t sigreturn;  // Where kSigreturnCode is.
};

// Has a thread in such a wait call function(text, number), and then wait again.
bool divert(int pid, int thread, const RemoteCall& call);

}  // namespace gputrace::arch
