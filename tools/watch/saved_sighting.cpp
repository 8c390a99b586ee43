#include "tools/watch/saved_sighting.hpp"

#include <algorithm>
#include <filesystem>

#include "tracer/copy/spool_folders.hpp"
#include "tracer/inspect/sighting_name.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kMagic = 0x314e454553555047;  // GPUSEEN1
constexpr size_t kLargestFile = 256 << 10;
constexpr int64_t kLatestNs = 4'000'000'000'000'000'000;

// The file is a FileHead, and then for each thread a ThreadHead, its name and its frames. A frame is its 32-bit line,
// its file and its function. Each text follows its 32-bit size. The file may end there, or go on with the first
// thread's Occupation, and then perhaps its exception in flight: the type, the message, a 32-bit count and that many
// frames.
struct FileHead {
  uint64_t magic;
  uint64_t nonce;
  int64_t taken_ns;
  int64_t idle_ns;
  uint32_t thread_count;
  uint32_t is_stopped;
};

struct ThreadHead {
  int64_t still_ns;
  int32_t id;
  uint16_t is_main;
  uint16_t frame_count;
};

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

std::string encode(const SightedException& exception) {
  std::string bytes;
  append_text(bytes, exception.type);
  append_text(bytes, exception.message);
  const auto count = static_cast<uint32_t>(exception.traceback.size());
  append_frames(bytes.append(bytes_of(&count)), exception.traceback);
  return bytes;
}

std::string encode(const SightedThread& thread) {
  const ThreadHead head{thread.still_ns, thread.id, thread.is_main, static_cast<uint16_t>(thread.python.size())};
  std::string bytes(bytes_of(&head));
  append_text(bytes, thread.name);
  append_frames(bytes, thread.python);
  return bytes;
}

std::string encode(const SightedProcess& sighting, uint64_t nonce) {
  FileHead head{kMagic, nonce, sighting.taken_ns, sighting.idle_ns, 0, sighting.is_stopped};
  std::string threads;
  for (const SightedThread& thread : sighting.threads) {
    const std::string bytes = encode(thread);
    if (sizeof head + threads.size() + bytes.size() > kLargestFile) continue;
    threads += bytes;
    ++head.thread_count;
  }
  std::string bytes = std::string(bytes_of(&head)) + threads;
  if (!sighting.threads.empty()) bytes += bytes_of(&sighting.threads.front().occupation);
  if (sighting.exception) bytes += encode(*sighting.exception);
  return bytes.substr(0, kLargestFile);
}

// Gives zeroes once the bytes have run out.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T value() {
    T result{};
    take(sizeof result).copy(reinterpret_cast<char*>(&result), sizeof result);
    return result;
  }
  std::string text() { return std::string(take(value<uint32_t>())); }
  std::vector<Frame> frames(uint32_t count) {
    std::vector<Frame> result;
    while (result.size() < count && !ran_out_) {
      Frame& frame = result.emplace_back();
      frame.line = value<int32_t>();
      frame.file = text();
      frame.function = text();
    }
    return result;
  }
  bool has_more() const { return !rest_.empty(); }
  bool ran_out() const { return ran_out_; }

 private:
  std::string_view take(size_t size) {
    ran_out_ |= size > rest_.size();
    const std::string_view taken = slice(rest_, 0, ran_out_ ? 0 : size);
    rest_ = slice(rest_, size);
    return taken;
  }

  std::string_view rest_;
  bool ran_out_ = false;
};

int64_t sane_time(int64_t time_ns) { return std::clamp<int64_t>(time_ns, 0, kLatestNs); }

std::optional<SightedProcess> decode(std::string_view bytes, uint64_t nonce) {
  Decoder decoder(bytes);
  const auto head = decoder.value<FileHead>();
  if (head.magic != kMagic || head.nonce != nonce) return std::nullopt;
  SightedProcess sighting{sane_time(head.taken_ns), sane_time(head.idle_ns), head.is_stopped != 0, {}};
  while (sighting.threads.size() < head.thread_count && !decoder.ran_out()) {
    const auto thread_head = decoder.value<ThreadHead>();
    SightedThread thread{thread_head.id, thread_head.is_main != 0, sane_time(thread_head.still_ns), decoder.text(), {}};
    thread.python = decoder.frames(thread_head.frame_count);
    sighting.threads.push_back(std::move(thread));
  }
  if (decoder.has_more() && !sighting.threads.empty())
    sighting.threads.front().occupation = decoder.value<Occupation>();
  if (decoder.has_more())
    sighting.exception = {decoder.text(), decoder.text(), decoder.frames(decoder.value<uint32_t>())};
  if (decoder.ran_out()) return std::nullopt;
  return sighting;
}

}  // namespace

SightingFile::SightingFile(const std::string& trace_path, int trace_file, uint64_t nonce)
    : folder_(std::filesystem::path(trace_path).parent_path()), nonce_(nonce) {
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

int SightingFile::open_folder() const {
  return is_remote() ? TraceFolder(destination_).open_folder(false) : open_own_folder();
}

int SightingFile::open_own_folder() const {
  return open(folder_.empty() ? "." : folder_.c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC);
}

void SightingFile::save(const SightedProcess& sighting) const {
  const Descriptor folder(open_folder());
  if (!folder) return;
  const auto unfinished = unfinished_sighting_name(nonce_);
  const std::string bytes = encode(sighting, nonce_);
  unlinkat(folder.get(), unfinished.c_str(), 0);
  // In a shared folder, someone may have put a link there.
  const Descriptor file(openat(folder.get(), unfinished.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return;
  fchmod(file.get(), mode_);
  const bool saved = write_fully(file.get(), bytes.data(), bytes.size(), 0) == 0 &&
                     renameat(folder.get(), unfinished.c_str(), folder.get(), sighting_name(nonce_).c_str()) == 0;
  if (!saved) unlinkat(folder.get(), unfinished.c_str(), 0);
}

std::optional<SightedProcess> SightingFile::load() const {
  const Descriptor folder(open_own_folder());
  const Descriptor file(
      openat(folder.get(), sighting_name(nonce_).c_str(), O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return std::nullopt;
  // A sighting can end a job, so another user must not be able to plant one.
  if (status.st_uid != owner_ && status.st_uid != geteuid()) return std::nullopt;
  std::string bytes(std::min<size_t>(status.st_size, kLargestFile), '\0');
  bytes.resize(std::max<ssize_t>(read(file.get(), bytes.data(), bytes.size()), 0));
  return decode(bytes, nonce_);
}

void SightingFile::remove() const {
  const Descriptor folder(open_folder());
  unlinkat(folder.get(), sighting_name(nonce_).c_str(), 0);
}

}  // namespace gputrace
