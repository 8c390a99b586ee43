#include "tools/check/wheel.hpp"

#include <fmt/core.h>
#include <zlib.h>

#include <deque>

#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kFileHeader = "PK\3\4", kDirectoryEntry = "PK\1\2", kEnd = "PK\5\6",
                           kEnd64Locator = "PK\6\7";
constexpr uint32_t kSeeZip64 = 0xffffffff;

class Inflater {
 public:
  explicit Inflater(std::string_view packed) : rest_(packed) {
    if (inflateInit2(&stream_, -MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  Inflater(const Inflater& other) : rest_(other.rest_) {
    if (inflateCopy(&stream_, const_cast<z_stream*>(&other.stream_)) != Z_OK) throw std::bad_alloc();
  }
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  uint64_t position() const { return stream_.total_out; }

  void read(char* into, uint32_t length) {
    stream_.next_out = reinterpret_cast<Bytef*>(into);
    for (stream_.avail_out = length; stream_.avail_out != 0;) {
      const std::string_view input = slice(rest_, 0, 1 << 30);
      stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
      stream_.avail_in = input.size();
      const int result = inflate(&stream_, Z_NO_FLUSH);
      rest_.remove_prefix(input.size() - stream_.avail_in);
      if (result != Z_OK && stream_.avail_out != 0) throw InputError("its compressed data is damaged");
    }
  }

 private:
  z_stream stream_{};
  std::string_view rest_;
};

// Saves the inflater's state at intervals, so that seeking back needs neither the whole file in memory nor inflating
// from the start.
class DeflatedBytes : public Bytes {
 public:
  DeflatedBytes(std::string_view packed, uint64_t size) : size_(size), current_(std::in_place, packed) {}

  uint64_t size() const override { return size_; }

  std::string_view view(uint64_t offset, uint64_t length) override {
    if (offset >= size_) return {};
    const uint64_t end = offset + std::min(length, size_ - offset);
    const size_t nearest = std::min<size_t>(offset / kStride + 1, checkpoints_.size());
    if (nearest != 0 && (offset < window_start() || checkpoints_[nearest - 1].position() > current_->position())) {
      current_.emplace(checkpoints_[nearest - 1]);
      window_.clear();
    }
    while (current_->position() < end) {
      if (current_->position() == checkpoints_.size() * kStride) checkpoints_.push_back(*current_);
      if (current_->position() <= offset) window_.clear();
      if (window_start() < offset) window_.erase(0, offset - window_start());
      const size_t step = std::min(kStep, size_ - current_->position());
      window_.resize(window_.size() + step);
      current_->read(&window_[window_.size() - step], step);
    }
    return slice(window_, offset - window_start(), end - offset);
  }

 private:
  static constexpr uint64_t kStep = 64 << 10, kStride = 64 * kStep;

  uint64_t window_start() const { return current_->position() - window_.size(); }

  uint64_t size_;
  std::optional<Inflater> current_;
  std::deque<Inflater> checkpoints_;
  std::string window_;  // The bytes just before the inflater's position.
};

// Sizes and offsets of 4 GiB and more are in an extra field, in this order.
void read_zip64(std::string_view extra, Wheel::Entry& entry) {
  MemoryBytes fields(extra);
  for (uint64_t at = 0; at + 4 <= extra.size(); at += 4 + fields.read<uint16_t>(at + 2)) {
    if (fields.read<uint16_t>(at) != 1) continue;
    uint64_t next = at + 4;
    for (uint64_t* value : {&entry.size, &entry.packed_size, &entry.header_offset}) {
      if (*value == kSeeZip64) *value = fields.read<uint64_t>(std::exchange(next, next + 8));
    }
  }
}

}  // namespace

bool is_zip(Bytes& bytes) { return bytes.view(0, 4) == kFileHeader; }

Wheel::Wheel(MemoryBytes& archive) : archive_(archive) {
  constexpr uint64_t kLongestEnd = 22 + 0xffff;
  const uint64_t tail = archive.size() - std::min(archive.size(), kLongestEnd);
  const size_t found = archive.view(tail, kLongestEnd).rfind(kEnd);
  if (found == std::string_view::npos) throw InputError("the wheel is cut off; download it again");
  const uint64_t end = tail + found;
  uint64_t count = archive.read<uint16_t>(end + 10), at = archive.read<uint32_t>(end + 16);
  if (archive.view(end - 20, 4) == kEnd64Locator) {
    const auto end64 = archive.read<uint64_t>(end - 12);
    count = archive.read<uint64_t>(end64 + 32);
    at = archive.read<uint64_t>(end64 + 48);
  }
  for (; count != 0; --count) {
    if (archive.view(at, 4) != kDirectoryEntry) throw InputError("the wheel is damaged; download it again");
    const auto name_size = archive.read<uint16_t>(at + 28), extra_size = archive.read<uint16_t>(at + 30);
    Entry entry{archive.read<uint32_t>(at + 42), archive.read<uint32_t>(at + 20), archive.read<uint32_t>(at + 24),
                archive.read<uint16_t>(at + 10), (archive.read<uint16_t>(at + 40) & 0111) != 0};
    read_zip64(archive.view(at + 46 + name_size, extra_size), entry);
    entries_.emplace(archive.view(at + 46, name_size), entry);
    at += 46 + name_size + extra_size + archive.read<uint16_t>(at + 32);
  }
}

std::unique_ptr<Bytes> Wheel::open(const Entry& entry) const {
  const uint64_t at = entry.header_offset;
  const std::string_view packed =
      archive_.view(at + 30 + archive_.read<uint16_t>(at + 26) + archive_.read<uint16_t>(at + 28), entry.packed_size);
  if (archive_.view(at, 4) != kFileHeader || packed.size() != entry.packed_size)
    throw InputError("the wheel is damaged; download it again");
  if (entry.method == 0) return std::make_unique<MemoryBytes>(packed);
  if (entry.method == Z_DEFLATED) return std::make_unique<DeflatedBytes>(packed, entry.size);
  throw InputError(fmt::format("it is compressed by method {}, not deflate; unpack the wheel first", entry.method));
}

}  // namespace gputrace
