// Where a trace goes and what it is called. Files are only ever created anew or renamed, never truncated.
#pragma once

#include "tracer/writer/settings.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace {

using NameText = FixedText<256>;

PathText expand_placeholders(std::string_view pattern, const wire::Identity& identity);

class TraceFolder {
 public:
  // Expands the placeholders in `pattern` for this process.
  TraceFolder(std::string_view pattern, const wire::Identity& identity);
  // For a path whose placeholders have been expanded.
  explicit TraceFolder(std::string_view path);

  // Puts a file under the writer, replacing its small one if it has one. Returns an errno, which is
  // EDQUOT if the run has reached GPUTRACE_LIMIT.
  int create(TraceWriter& writer, Extent extent, const Settings& settings) const;
  // Gives the trace its write bits back.
  void finish(const wire::Identity& identity, mode_t mode) const;
  // Whether the process with this pid, a child of `parent`, has a trace here.
  bool holds_child(const wire::Identity& parent, int pid) const;

  // Whether another process of this run has the main name.
  bool holds_run(const wire::Identity& identity) const;

  // The steps of create(), for the copier. The folder's descriptor, or -1 with errno set.
  int open_folder(bool make_if_missing) const;
  // Readers pass over hidden files, so none sees one half made.
  NameText unfinished_name(const wire::Identity& identity) const;
  // A copy may arrive long after its process started, and then leaves the main name to a newer run.
  enum Arrival { kPrompt, kLate };
  // Gives the unfinished file its name. Returns an errno.
  int publish(int folder, const wire::Identity& identity, unsigned earlier_runs_kept, Arrival arrival) const;
  // The name under which the process's own file now lies; empty if it is gone.
  NameText locate(int folder, const wire::Identity& identity) const;
  // By the name alone. Other files must not even be opened: closing one would drop the job's fcntl locks on it.
  bool may_be_trace(std::string_view name) const;
  // The same, for the host of `identity`.
  bool may_be_trace_from(std::string_view name, const wire::Identity& identity) const;
  bool is_unfinished_name(std::string_view name, const wire::Identity& identity) const;

  const PathText& path() const { return folder_; }
  // The name that one process of the latest run gets, such as trace.bin.
  const NameText& main_name() const { return main_name_; }
  // trace.HOST.PID.bin
  NameText sibling_name(const wire::Identity& identity) const;
  // trace.HOST.PID.NONCE.bin, where the other name is taken.
  NameText retired_name(const wire::Identity& identity) const;

 private:
  NameText name_with(std::string_view insertion) const;
  bool take_main_name(int folder, const char* current, const wire::Identity& identity, Arrival arrival) const;

  PathText folder_;
  NameText main_name_;
  bool names_vary_ = false;
  bool named_by_rank_ = false;
};

// -1 unless it is a regular file of a size that a trace can have.
int open_trace_at(int folder, const char* name);
bool read_header_at(int folder, const char* name, wire::Header& header);
// With its sighting.
void remove_trace(int folder, const char* name, uint64_t nonce);
bool is_trace_of_child(int folder, const char* name, const wire::Identity& parent, int pid);

}  // namespace gputrace
