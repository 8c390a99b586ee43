// What `gputrace run` knows of how its command ended: whether it was killed, by whom, and what the host did. It goes
// into a small trace of its own, as a preloaded launcher's does.
#pragma once

#include <mutex>
#include <string>

#include "tracer/writer/host_notes.hpp"
#include "tracer/writer/trace_file.hpp"

namespace gputrace {

// Several threads may use it at once.
class ChildRecord {
 public:
  ChildRecord(int child, std::string shim);

  // Makes the file only if the child has a trace, so that a command that never used a GPU leaves nothing behind.
  void note(wire::ChildAction action, int signal);
  // Only news of something wrong counts as a note.
  template <class Evidence>
  void note_host(const Evidence& evidence) {
    const std::lock_guard lock(mutex_);
    if (started_ && host_.note(writer_, evidence)) has_notes_ = has_news_of_host_ = true;
  }
  void save_news_of_host();
  // There are notes, but no file for them.
  bool is_unsaved();
  // Makes the file all the same: the child may be a shell or a launcher, whose descendants have the traces.
  void save();
  void finish();

 private:
  void create_file();

  int child_;
  std::string shim_;
  PathText pattern_;
  std::mutex mutex_;
  TraceFile file_{shim_};
  TraceWriter writer_;
  bool started_;
  HostNotes host_{};
  bool has_notes_ = false;
  bool has_news_of_host_ = false;
};

}  // namespace gputrace
