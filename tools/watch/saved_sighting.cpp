#include "tools/watch/saved_sighting.hpp"

#include <algorithm>

#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kMagic = 0x314e454553555047;  // GPUSEEN1
constexpr int64_t kLatestNs = 4'000'000'000'000'000'000;

// The file is a FileHead, and then for each thread a ThreadHead, its name and its frames. The file may end there, or go
// on with the first thread's Occupation, and then perhaps its exception in flight: the type, the message, a 32-bit
// count and that many frames.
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
    if (sizeof head + threads.size() + bytes.size() > SideFile::kLargest) continue;
    threads += bytes;
    ++head.thread_count;
  }
  std::string bytes = std::string(bytes_of(&head)) + threads;
  if (!sighting.threads.empty()) bytes += bytes_of(&sighting.threads.front().occupation);
  if (sighting.exception) bytes += encode(*sighting.exception);
  return bytes.substr(0, SideFile::kLargest);
}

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

void save_sighting(const SideFile& file, const SightedProcess& sighting) { file.save(encode(sighting, file.nonce())); }

std::optional<SightedProcess> load_sighting(const SideFile& file) { return decode(file.load(), file.nonce()); }

}  // namespace gputrace
