// The kinds of log line that carry evidence, and the wordings in which their writers have printed them.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

namespace gputrace {

enum class LogLine : uint8_t {
  // Python.
  kTraceback,
  kFrame,
  kChained,
  kIgnoredException,
  kThreadException,
  kErrorLine,
  kCudaError,
  kCrash,
  // C++ and CUDA.
  kUncaughtThrow,
  kKernelAssertion,
  // PyTorch's watchdog.
  kWorkTimedOut,
  kTimedOut,
  kGroupStatus,
  kWatchdogError,
  kWatchdogStuck,
  kFailedStack,
  // Launchers.
  kWorkerEnded,
  kWorkerStopped,
  kSpawnedError,
  kLauncherStarted,
  kLauncherStopped,
  kRestart,
  kSuccess,
  kSummaryTitle,
  kSummaryHost,
  kSummaryRank,
  kSummaryExit,
  // NCCL.
  kNcclWarning,
  kNcclCommunicator,
  kNcclCollective,
  kNcclSetting,
  kNcclVersion,
  // Schedulers.
  kMemoryKill,
  kCancelled,
  kTasksEnded,
  // The kernel.
  kKernelMessage,
  kGpuUuid,
  kGpuNamed,
  kGpuGone,
};

// A wording is found anywhere in a line. It starts with kWordingStart or more fixed letters; `{#name}` then stands for
// an integer, and `{name}` for the text up to the next fixed letters, or else to the end of the line.
struct LogWording {
  LogLine line;
  std::string_view text;
};
inline constexpr size_t kWordingStart = 6;
std::span<const LogWording> log_wordings();

// The prefixes by which PyTorch's watchdog names the group that a line is about, and the rank that prints it.
std::span<const std::string_view> group_wordings();
// A line of a stack that the watchdog prints.
inline constexpr std::string_view kWatchdogFrame = "#{#index} {function} from {file}:{#line}";

// Whether the line is of those that libraries append to the message of an exception.
bool continues_a_message(std::string_view line);
// Whether the line is followed by one that belongs to it, whatever that says.
bool announces_next_line(std::string_view line);

// Whether a line of a program's own suggests that it is working.
bool shows_progress(std::string_view line);
// Whether the line is of a kind that libraries and launchers print while a job goes down.
bool is_parting_noise(std::string_view line);

}  // namespace gputrace
