#include "analyzers/knowledge/log_lines.hpp"

#include <algorithm>
#include <string>

#include "tracer/format/text.hpp"

namespace gputrace {

std::span<const LogWording> log_wordings() {
  using enum LogLine;
  static constexpr LogWording kWordings[] = {
      {kTraceback, "Traceback (most recent call last):"},
      {kFrame, R"(File "{file}", line {#line}{rest})"},
      {kChained, "During handling of the above exception"},
      {kChained, "The above exception was the direct cause"},
      {kIgnoredException, "Exception ignored "},
      {kThreadException, "Exception in thread "},
      {kSpawnedError, "-- Process {#rank} terminated with the following error"},
      {kWorkerEnded, "ProcessExitedException: process {#rank} terminated with signal {signal}"},
      {kWorkerEnded, "ProcessExitedException: process {#rank} terminated with exit code {#code}"},
      {kErrorLine, "Error: "},
      {kCudaError, "CUDA_ERROR_"},
      {kCudaError, "CUDA error"},
      {kCudaError, "CUDA Error"},
      {kCudaError, "Cuda error"},
      {kCudaError, "Cuda Error"},
      {kCudaError, "CUDA failure"},
      {kCudaError, "Cuda failure"},
      {kCrash, "Fatal Python error: {signal}"},
      {kCrash, "] Signal: {signal} ({#})"},

      {kUncaughtThrow, "what():  {message}"},
      {kKernelAssertion, "] Assertion `{condition}` failed"},

      // PyTorch 2.0's watchdog gave no sizes.
      {kWorkTimedOut,
       "Watchdog caught collective operation timeout: WorkNCCL(SeqNum={#sequence}, OpType={operation}, NumelIn={#in}, "
       "NumelOut={#out}, Timeout(ms)={#limit}) ran for {#ran} "},
      {kWorkTimedOut,
       "Watchdog caught collective operation timeout: WorkNCCL(SeqNum={#sequence}, OpType={operation}, "
       "Timeout(ms)={#limit}) ran for {#ran} "},
      {kWorkTimedOut,
       "Watchdog caught collective operation timeout: WorkNCCL(SeqNum={#sequence}, OpType={operation}, "
       "TensorShape={}Timeout(ms)={#limit}) ran for {#ran} "},
      {kTimedOut, "Watchdog caught collective operation timeout: WorkNCCL(OpType={}ran for {#ran} "},
      // PyTorch 2.4 and 2.5, then 2.6 to 2.10.
      {kGroupStatus, "ast enqueued NCCL work: {#enqueued}, last completed NCCL work: {#completed}"},
      {kGroupStatus, "ast enqueued work: {#enqueued},{}last completed work: {#completed}"},
      {kWatchdogError, "watchdog thread terminated with exception: {message}"},
      {kWatchdogError, ") raised the following async exception: {message}"},
      {kWatchdogStuck, "watchdog got stuck for {#seconds} seconds"},
      {kFailedStack, "Stack trace of the failed collective: "},
      // PyTorch 2.16.
      {kTimedOut, "] Operation timed out after {#ran} ms"},
      {kTimedOut, "] Aborting process on rank {#} due to timeout"},
      {kWatchdogError, "] Aborting process on rank {#} due to error - {message}"},
      {kNcclWarning, "NCCL Last Error: {message}"},

      // torchrun.
      {kWorkerEnded, "failed (exitcode: {#code}) local_rank: {#local} (pid: {#pid})"},
      {kWorkerStopped, "Sending process {#pid} closing signal {signal}"},
      {kLauncherStarted, "Setting OMP_NUM_THREADS environment variable for each process"},
      {kLauncherStopped, " death signal, shutting down workers"},
      {kRestart, "will restart worker group"},
      {kSuccess, "worker group successfully finished"},
      {kSummaryTitle, " FAILED{rest}"},
      {kSummaryHost, "host      : {host}"},
      {kSummaryRank, "rank      : {#rank} (local_rank: {#local})"},
      {kSummaryExit, "exitcode  : {#code} (pid: {#pid})"},
      // DeepSpeed, which quotes its last worker's command whichever failed; Lightning; Open MPI.
      {kWorkerEnded, "] exits with return code = {#code}"},
      {kWorkerEnded, "[rank: {#rank}] Child process with PID {#pid} terminated with code {#code}"},
      {kWorkerEnded, "Child process with PID {#pid} terminated with code {#code}"},
      {kWorkerEnded, "noticed that process rank {#rank} with PID {#} on node {host} exited on signal {#signal}"},

      {kNcclWarning, " NCCL WARN {message}"},
      {kNcclCommunicator, "comm 0x{comm} rank {#rank} nranks {#size} cudaDev {#} {}busId {bus} {rest}"},
      {kNcclCollective,
       ": opCount {number} sendbuff {} count {#count} datatype {#type} op {#reduction} root {#root} comm 0x{comm} "
       "[nranks={#size}]"},
      {kNcclSetting, "INFO NCCL_{name} set by environment to {value}"},
      {kNcclVersion, "NCCL version {#major}.{#minor}.{#patch}"},

      // Slurm, and Kubernetes.
      {kMemoryKill, " oom-kill event"},
      {kMemoryKill, " oom_kill event"},
      {kMemoryKill, "OOMKilled"},
      {kCancelled, " CANCELLED AT {why}"},
      {kTasksEnded, "srun: error: {host}: task {tasks}: {how}"},
      {kTasksEnded, "srun: error: {host}: tasks {tasks}: {how}"},

      {kKernelMessage, "NVRM: Xid ("},
      {kKernelMessage, ": SXid ("},
      {kGpuUuid, "NVRM: GPU at PCI:{address}: GPU-{uuid}"},
      {kKernelMessage, "NVRM: GPU {}fallen off the bus"},
      {kKernelMessage, "Killed process {#} ({name})"},
      {kGpuNamed, "NVRM: The NVIDIA GPU {address}"},
      {kGpuGone, "NVRM: fallen off the bus"},
  };
  return kWordings;
}

std::span<const std::string_view> group_wordings() {
  static constexpr std::string_view kWordings[] = {"[PG ID {#} PG GUID {group} Rank {#member}]",
                                                   "[PG {group} Rank {#member}]", "[TC][rank={#member}][name={group}]",
                                                   "[Rank {#member}]"};
  return kWordings;
}

bool continues_a_message(std::string_view line) {
  constexpr std::string_view kStarts[] = {"nccl",           "Last error:", "CUDA kernel errors",     "For debugging",
                                          "Compile with `", "Search for",  "Device-side assertions", "This is usually",
                                          "Disable NVLS",   "Parameter ",  "Exception raised from"};
  return std::ranges::any_of(kStarts, [&](std::string_view start) { return line.starts_with(start); });
}

bool announces_next_line(std::string_view line) { return line.starts_with("Last error:"); }

bool shows_progress(std::string_view line) {
  std::string lower(slice(line, 0, 200));
  for (char& letter : lower) letter = static_cast<char>(tolower(static_cast<unsigned char>(letter)));
  constexpr std::string_view kWords[] = {"step",  "epoch",    "iter",     "loss",     "it/s",         "s/it",
                                         "batch", "tokens/s", "finished", "complete", "done",         "saved",
                                         "retry", "resum",    "continu",  "skipping", "falling back", "success"};
  return std::ranges::any_of(kWords, [&](std::string_view word) { return contains(lower, word); });
}

bool is_parting_noise(std::string_view line) {
  constexpr std::string_view kParts[] = {"wandb:",
                                         "NCCL INFO",
                                         "srun: ",
                                         "slurmstepd",
                                         ".cpp:",
                                         "frame #",
                                         "Warning",
                                         "torch/distributed",
                                         "warnings.warn",
                                         "=====",
                                         "-----",
                                         "error_file",
                                         "traceback :",
                                         "time      :",
                                         "Failures:",
                                         "Root Cause",
                                         "terminate called",
                                         "NO_OTHER_FAILURES",
                                         "core dumped"};
  return std::ranges::any_of(kParts, [&](std::string_view part) { return contains(line, part); });
}

}  // namespace gputrace
