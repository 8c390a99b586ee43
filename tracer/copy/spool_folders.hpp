// The node-local folders in which traces wait to be copied to a network file system.
#pragma once

#include <sys/stat.h>

#include "tracer/copy/format.hpp"
#include "tracer/inspect/small_file.hpp"

namespace gputrace {

// Calls visit(path) for each place in order of preference, until it returns false. TMPDIR is not among them: it differs
// between the job and its reader, and schedulers empty it. /dev/shm is last, since NCCL and data loaders need it.
template <class Visit>
void for_each_spool_folder(Visit visit) {
  const auto visit_under = [&](std::string_view parent) {
    PathText path;
    return visit(path << parent << "/gputrace-" << geteuid());
  };
  if (const std::string_view chosen = variable_text("GPUTRACE_SPOOL"); chosen.starts_with('/')) {
    visit_under(chosen);
    return;
  }
  for (const std::string_view parent : {"/tmp", "/var/tmp", "/dev/shm"}) {
    if (!visit_under(parent)) return;
  }
}

// Anybody could have made a folder of that name, so it counts only if it is this user's alone. Otherwise -1.
inline int open_spool_folder(const char* path) {
  const int folder = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
  struct stat status {};
  if (folder < 0 || (status_at(folder, "", status) && status.st_uid == geteuid() && (status.st_mode & 022) == 0))
    return folder;
  close(folder);
  return -1;
}

inline bool read_spool_note(int file, wire::SpoolNote& note) {
  return pread(file, &note, sizeof note, wire::kSpoolNoteOffset) == sizeof note && note.magic == wire::kSpoolMagic;
}

}  // namespace gputrace
