// Which run and attempt a command is about, and reading its traces.
#pragma once

#include <filesystem>

#include "tracer/reader/catalogue.hpp"

namespace gputrace {

struct Choice {
  std::vector<std::string> paths;
  std::string run;
  std::optional<int> attempt;
};

struct Selection {
  std::string run;
  int64_t started_ns = 0;
  int attempt = 0;
  std::vector<int> attempts;
  std::vector<Source> sources;      // Of the chosen attempt.
  std::vector<Source> all_sources;  // Of the whole run.
  std::vector<std::string> unreadable;
  std::vector<std::string>
      other_runs;  // Ids of runs that are left out, although the user named their files or folders.
  std::vector<std::string> logs;
  std::vector<std::string> dumps;
  std::string searched_folder;  // If they are only what lay in the one folder that was given.
  std::string newer_probe;      // The id of a run that was passed over, because it did no GPU work.
};

// The folder above the first placeholder in GPUTRACE_OUTPUT, which holds all processes' traces.
std::filesystem::path trace_folder();
Catalogue catalogue_of(const Choice& choice);
// The run of the files that were named, or else the newest that is no probe; and likewise its attempt. Throws
// InputError.
Selection select(const Choice& choice);
Selection selection_of(const Run& run, int attempt);
// Another attempt of the same run. Throws InputError unless it is one of `selection.attempts`.
Selection with_attempt(const Selection& selection, int attempt);

// Calls read(index) for each path, from several threads. Returns the messages of the InputErrors that it threw.
std::vector<std::string> read_in_parallel(std::string_view activity, const std::vector<std::string>& paths,
                                          const std::function<void(size_t)>& read);

// Throws InputError if writing there would destroy a trace or a pack.
void refuse_to_overwrite_trace(const std::string& path, bool may_replace_pack = false);

}  // namespace gputrace
