#include "tools/watch/child_record.hpp"

#include <filesystem>

#include "tracer/writer/run_identity.hpp"

namespace gputrace {

ChildRecord::ChildRecord(int child, std::string shim) : child_(child), shim_(std::move(shim)) {
  std::error_code error;
  pattern_ = output_pattern(std::filesystem::current_path(error).string());
  started_ = !error && writer_.start(TraceWriter::kSmallestSize);
  if (!started_) return;
  identify_process(writer_.header().identity);
  writer_.set_flag(wire::kIsWrapper);
}

void ChildRecord::note(wire::ChildAction action, int signal) {
  const std::lock_guard lock(mutex_);
  if (!started_) return;
  writer_.define(wire::ChildEvent{{}, ticks(), child_, action, signal});
  writer_.update_clock();
  has_notes_ = true;
  if (writer_.extent() == Extent::kNoFile && child_has_trace(pattern_.view(), writer_.header().identity, child_))
    create_file();
}

bool ChildRecord::is_unsaved() {
  const std::lock_guard lock(mutex_);
  return has_notes_ && writer_.extent() == Extent::kNoFile;
}

void ChildRecord::save() {
  const std::lock_guard lock(mutex_);
  if (has_notes_ && writer_.extent() == Extent::kNoFile) create_file();
}

void ChildRecord::save_news_of_host() {
  const std::lock_guard lock(mutex_);
  if (has_news_of_host_ && writer_.extent() == Extent::kNoFile) create_file();
}

void ChildRecord::create_file() { file_.create(writer_, Extent::kSmall, read_settings(), pattern_.view()); }

void ChildRecord::finish() {
  const std::lock_guard lock(mutex_);
  if (writer_.extent() == Extent::kNoFile) return;
  writer_.header().ending = wire::Ending::kExited;
  file_.finish(writer_, read_settings());
}

}  // namespace gputrace
