#include "tools/watch/side_file.hpp"

#include <algorithm>
#include <filesystem>

#include "tracer/copy/spool_folders.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {

void append_text(std::string& bytes, std::string_view text) {
  text = slice(text, 0, limits::kFrameText);
  const auto size = static_cast<uint32_t>(text.size());
  bytes.append(bytes_of(&size)).append(text);
}

void append_frames(std::string& bytes, const std::vector<Frame>& frames) {
  for (const Frame& frame : frames) {
    const int32_t line = frame.line;
    bytes.append(bytes_of(&line));
    append_text(bytes, frame.file);
    append_text(bytes, frame.function);
  }
}

SideFile::SideFile(std::string_view kind, const std::string& trace_path, int trace_file, uint64_t nonce)
    : kind_(kind), folder_(std::filesystem::path(trace_path).parent_path()), nonce_(nonce) {
  if (struct stat status{}; fstat(trace_file, &status) == 0) {
    owner_ = status.st_uid;
    // A live trace has no write bits.
    mode_ = (status.st_mode & 0666) | 0200;
  }
  if (wire::SpoolNote note{}; read_spool_note(trace_file, note)) {
    destination_ = field_text(note.destination);
    mode_ = note.file_mode & 0666;
  }
}

int SideFile::open_folder() const {
  return is_remote() ? TraceFolder(destination_).open_folder(false) : open_own_folder();
}

int SideFile::open_own_folder() const {
  return open(folder_.empty() ? "." : folder_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
}

void SideFile::save(std::string_view bytes) const {
  const Descriptor folder(open_folder());
  if (!folder) return;
  const auto unfinished = unfinished_side_file_name(kind_, nonce_);
  unlinkat(folder.get(), unfinished.c_str(), 0);
  // In a shared folder, someone may have put a link there.
  const Descriptor file(openat(folder.get(), unfinished.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return;
  fchmod(file.get(), mode_);
  const bool saved =
      write_fully(file.get(), bytes.data(), bytes.size(), 0) == 0 &&
      renameat(folder.get(), unfinished.c_str(), folder.get(), side_file_name(kind_, nonce_).c_str()) == 0;
  if (!saved) unlinkat(folder.get(), unfinished.c_str(), 0);
}

std::string SideFile::load() const {
  const Descriptor folder(open_own_folder());
  const Descriptor file(
      openat(folder.get(), side_file_name(kind_, nonce_).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return "";
  // A sighting can end a job, so another user must not be able to plant one.
  if (status.st_uid != owner_ && status.st_uid != geteuid()) return "";
  std::string bytes(std::min<size_t>(status.st_size, kLargest), '\0');
  bytes.resize(std::max<ssize_t>(read(file.get(), bytes.data(), bytes.size()), 0));
  return bytes;
}

void SideFile::remove() const {
  const Descriptor folder(open_folder());
  unlinkat(folder.get(), side_file_name(kind_, nonce_).c_str(), 0);
}

}  // namespace gputrace
