// A running process as /proc shows it, and the workers under a launcher.
#pragma once

#include <map>

#include "tracer/reader/trace.hpp"

namespace gputrace {

// All the mappings of one file.
struct MappedFile {
  std::string path;  // As the process sees it.
  uint64_t start;
  uint64_t end;
  std::string readable_path;  // A path to the same file that works from here, even across mount namespaces.
  bool has_code;
  bool is_shared;
};

std::vector<MappedFile> mapped_files(int pid);
// The path of the trace that the process with these files is writing; empty if there is none.
std::string trace_among(const std::vector<MappedFile>& files, uint64_t process_start);

struct Target {
  // Throws InputError, saying what to do, if the process is absent or may not be read.
  explicit Target(int pid);

  bool is_alive() const;
  bool uses_gpu_libraries() const;
  std::optional<std::string_view> variable(std::string_view name) const;

  int pid;
  int found_under = 0;  // The pid that find_workers was given.
  wire::Identity identity{};
  std::string arguments;                 // Each ended by NUL.
  std::vector<std::string> environment;  // As it was at the start.
  std::vector<MappedFile> files;
  std::string trace_path;        // Empty if it is not writing a trace.
  bool has_whole_trace = false;  // The trace began with the process, and not with an injection.
};

// The worker processes at or under these pids, which may be launchers or wrappers. Throws InputError.
std::vector<Target> find_workers(const std::vector<int>& pids);
// Throws InputError unless the workers can be of one job. It may have several worlds, each with its own rank 0.
void refuse_several_jobs(const std::vector<Target>& workers);
// This user's processes here that belong to the Slurm job and use a GPU.
std::vector<int> processes_of_slurm_job(std::string_view job_id);
std::vector<int> descendants_of(int pid);

std::string read_proc(int pid, std::string_view entry);
// The value of a line such as "Uid:\t0" in a status file.
std::string_view status_field(std::string_view status, std::string_view name);
std::vector<int> numbered_entries(const std::string& folder);

// Why the kernel refuses to show or trace this process, and what would allow it.
std::string explain_refusal(int pid);

}  // namespace gputrace
