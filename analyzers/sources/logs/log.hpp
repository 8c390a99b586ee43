// The evidence in logs, as it was printed. Which process printed what is worked out afterwards, from all logs together.
#pragma once

#include <deque>
#include <functional>
#include <list>
#include <map>

#include "analyzers/model/process.hpp"
#include "analyzers/sources/logs/prefixes.hpp"

namespace gputrace {

struct LogFile {
  // How much of the program's own output there had been by some line.
  struct Output {
    uint64_t lines = 0;
    uint64_t progress = 0;  // Lines that show progress. They are counted only shortly after a failure.
  };

  std::string path;
  int rank = -1;  // `rank` and `local_rank` come from the file's path.
  int local_rank = -1;
  int64_t written_ns = 0;
  Output output;
  bool is_recognised = false;
  bool is_cut_off = false;
  bool is_error_file = false;  // torchrun's error.json, which holds what ended a worker.
  std::string named_gpu;       // The GPU named in the first line of a kernel message of several lines.
  std::deque<std::pair<uint64_t, int64_t>> stamps;  // The latest lines that gave a time.
};

// A line that was recognised.
struct Said {
  const LogFile* file = nullptr;
  uint64_t line = 0;
  std::string text;
  LogFile::Output before;

  // A line without a time is put just before the next that has one.
  int64_t time_ns() const;
  LogFile::Output output_after() const {
    return {file->output.lines - before.lines, file->output.progress - before.progress};
  }
  Citation cite(Citation::Topic topic) const { return {topic, file->path, line, text}; }
};

// An exception, with or without a traceback.
struct PrintedError {
  Said at;
  Raised how = Raised::kUncaught;  // If it was not caught.
  std::string type;
  std::string message;
  std::vector<Frame> frames;  // Outermost first.
  int rank = -1;              // If a launcher prints it for a worker.
  bool is_surely_fatal = false;
};

// What the watchdog says of one group.
struct WatchedGroup {
  std::string name;  // Empty if no line gives it.
  int member = -1;
  std::optional<Said> timed_out_at;
  std::optional<Said> status_at;
  std::optional<Operation> operation;  // The operation that timed out, if it is understood.
  uint64_t sequence = 0;
  int64_t ran_ns = 0;
  int64_t enqueued = -1;
  int64_t completed = -1;
  std::vector<Frame> frames;  // Innermost first.
};

// From NCCL's INFO lines.
struct LoggedCommunicator {
  int rank = -1;
  int size = 0;
  uint64_t identity = 0;        // Zero if no line gives it.
  bool is_from_start = false;   // The log has the line of the communicator's creation.
  bool starts_at_zero = false;  // By the `opCount` of its first line.
  uint64_t count = 0;
  std::deque<Operation> latest;
  Said last;
};

struct WorkerEnd {
  Said at;
  int rank = -1;
  int local_rank = -1;
  int pid = 0;
  std::string host;
  std::optional<int> exit_code;
  int signal = 0;
  bool was_stopped = false;  // By its launcher.
  bool is_of_task = false;   // srun reported it for a task, which may be a launcher.
  bool met_memory_killer = false;
};

struct Stream;

// The lines that have the same prefixes, and so come from one process.
struct Voice {
  Stream* stream = nullptr;
  SpeakerOf<std::string> speaker;
  std::vector<PrintedError> errors;  // The latest few.
  std::vector<Said> warnings;        // NCCL's.
  std::optional<Said> timed_out_at;
  int64_t waited_ns = 0;
  std::optional<Said> stuck_at;  // Where PyTorch reported that the watchdog itself was stuck.
  std::optional<WorkerEnd> crash;
  std::list<WatchedGroup> groups;
  std::map<std::string, LoggedCommunicator, std::less<>> communicators;  // By address.
  int device = kNoDevice;
  std::string pci_bus_id;
  std::map<std::string, std::string, std::less<>> variables;
};

// The voices of one origin in one file.
struct Stream {
  const LogFile* file = nullptr;
  OriginOf<std::string> origin;
  std::map<SpeakerOf<std::string>, Voice> voices;
  std::deque<WorkerEnd> ends;
  WatchedGroup* open_stack = nullptr;  // The group whose stack the watchdog is printing.
  std::string program;
  std::string host;           // As its launcher's summary gives it.
  bool has_launcher = false;  // If so, the stream's task number is not a rank.
  bool has_succeeded = false;
  uint64_t failed_at_line = 0;  // Where its launcher last said that a worker had failed.
  uint64_t attempt_line = 0;    // Lines before this one belong to earlier attempts.
};

struct LoggedKernelEvent {
  Said at;
  KernelEvent event;  // Its time is zero if the line gives no date.
  std::string host;
  std::string program;
};

// Its parts point to each other.
struct Logs {
  std::deque<LogFile> files;
  std::deque<Stream> streams;
  std::deque<LoggedKernelEvent> kernel_events;                              // The latest.
  std::map<std::pair<const LogFile*, std::string>, std::string> gpu_uuids;  // By PCI address.
  std::optional<Said> memory_kill;
  std::optional<Said> stop;       // A scheduler or a user ended the job.
  std::optional<Said> assertion;  // In a kernel.
  int nccl_version = 0;

  size_t voice_count = 0;
  size_t bytes_kept = 0;
  // Counts bytes against the limit on memory, and throws InputError beyond it.
  void keep(size_t bytes);
};

// Adds a log, or torchrun's error.json. Throws InputError.
void read_log(const std::string& path, Logs& logs, const std::function<void(uint64_t bytes)>& progress);

}  // namespace gputrace
