#include "tracer/writer/trace_file.hpp"

#include <cerrno>

namespace gputrace {
namespace {

const char* error_text(int error) {
  if (error == EFBIG) return "the file size limit (ulimit -f) is below GPUTRACE_BUFFER";
  if (error == EDQUOT) return "the run has reached GPUTRACE_LIMIT, or a disk quota";
  if (error == ENOSPC) return "No space left on device, or too little to spare";
  if (error == ENODEV) return "this file system has no shared mappings";
  if (error == ELOOP) return "the path has a loop, or another user's link in a folder that all can write to";
  return strerror(error);
}

}  // namespace

bool TraceFile::create(TraceWriter& writer, Extent extent, const Settings& settings, std::string_view pattern) {
  const Mounts mounts;
  if (!spool_.path().empty()) return create_spooled(writer, extent, settings, mounts);
  destination_ = expand_placeholders(pattern, writer.header().identity);
  if (!destination_.full() && !mounts.is_local(destination_.view()))
    return create_spooled(writer, extent, settings, mounts);

  const int error = folder_.emplace(pattern, writer.header().identity).create(writer, extent, settings);
  if (error == ENODEV) return create_spooled(writer, extent, settings, mounts);
  if (error != 0) {
    complaint_ << "not recording: cannot create a trace in " << folder_->path().view() << ": " << error_text(error)
               << ". Set GPUTRACE_OUTPUT to another folder";
  }
  return error == 0;
}

bool TraceFile::create_spooled(TraceWriter& writer, Extent extent, const Settings& settings, const Mounts& mounts) {
  if (const int error = spool_.create(writer, extent, settings, destination_.view(), mounts); error != 0) {
    complaint_.shorten(0);
    complaint_ << "not recording: a trace for " << destination_.view()
               << " must be written to local storage first, and that failed: " << error_text(error)
               << ". Set GPUTRACE_SPOOL to a local folder with 300 MB free";
    return false;
  }
  if (const int error = spool_.start_copier(shim_); error != 0) complain_of_copy(error);
  return true;
}

void TraceFile::complain_of_copy(int error) {
  complaint_.shorten(0);
  complaint_ << "cannot copy the trace to " << destination_.view() << ": " << error_text(error) << ". It stays in "
             << spool_.path().view();
}

void TraceFile::finish(TraceWriter& writer, const Settings& settings) {
  if (!spool_.path().empty()) {
    if (const int error = spool_.wait_for_copier(writer); error != 0) complain_of_copy(error);
  } else if (folder_) {
    writer.trim();
    folder_->finish(writer.header().identity, settings.file_mode);
  }
}

bool child_has_trace(std::string_view pattern, const wire::Identity& parent, int pid) {
  const Mounts mounts;
  if (spool_holds_child(mounts, parent, pid)) return true;
  wire::Identity child = parent;
  child.pid = pid;
  return mounts.is_local(expand_placeholders(pattern, child).view()) &&
         TraceFolder(pattern, child).holds_child(parent, pid);
}

bool run_has_trace(std::string_view pattern, const wire::Identity& own) {
  const Mounts mounts;
  // Where each process has a name of its own, the parent's is the one to try.
  wire::Identity parent = own;
  parent.pid = own.parent_pid;
  if (!mounts.is_local(expand_placeholders(pattern, parent).view())) return spool_holds_run(mounts, own);
  return TraceFolder(pattern, parent).holds_run(own);
}

}  // namespace gputrace
