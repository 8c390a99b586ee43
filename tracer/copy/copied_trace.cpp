#include "tracer/copy/copied_trace.hpp"

#include <algorithm>
#include <thread>

#include "tracer/copy/format.hpp"

namespace gputrace {
namespace {

// Data that is read in the middle of a write is usually complete a moment later, so retry.
template <class Read, class IsWhole>
bool read_until_whole(int& retries_left, Read read, IsWhole is_whole) {
  for (; !is_whole(); read()) {
    if (retries_left-- <= 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

class CopiedTrace {
 public:
  CopiedTrace(const ReadAt& read, uint64_t length) : read_(read), length_(std::min(length, wire::kLargestFile)) {}

  bool read_header(wire::CopyHeader& copy) {
    const auto read = [&] { read_(0, {reinterpret_cast<char*>(&copy), sizeof copy}); };
    read();
    if (copy.magic != wire::kCopyMagic) return false;
    torn |= !read_until_whole(retries_left_, read, [&] { return copy.checksum == wire::checksum_of(copy); });
    return true;
  }

  // Blanks all chunks but an unbroken run of the newest and those that are owned, and counts the others as overwritten.
  void read_ring(wire::CopyHeader& copy, wire::RingIndex index, Tail tail) {
    wire::Ring& ring = copy.header.rings[index];
    if (ring.chunk_size <= sizeof(wire::Chunk) || ring.chunk_size % 8 != 0 || ring.region.offset >= length_) return;
    const uint64_t count = std::min<uint64_t>(
        {ring.tickets, ring.chunk_count, std::min(ring.region.size, length_ - ring.region.offset) / ring.chunk_size});
    const std::vector<uint64_t>& wanted = chunks_[index] = find_ring_end(read_, copy.header, index, count, tail).chunks;
    std::vector<char>& bytes = rings_[index];
    bytes.resize(wanted.size() * ring.chunk_size);
    gather_chunks(read_, ring, wanted, bytes);
    const auto chunk_at = [&](uint64_t i) { return reinterpret_cast<wire::Chunk*>(&bytes[i * ring.chunk_size]); };

    uint64_t floor = copy.rings[index].floor;
    for (size_t place = 0; place < wanted.size(); ++place) {
      const uint64_t i = wanted[place];
      wire::Chunk& chunk = *chunk_at(place);
      const bool whole = read_until_whole(
          retries_left_,
          [&] {
            read_(ring.region.offset + i * ring.chunk_size, {reinterpret_cast<char*>(&chunk), ring.chunk_size});
          },
          [&] {
            return (chunk.generation == 0 && chunk.owned == 0) ||
                   (chunk.used <= ring.chunk_size - sizeof chunk && chunk.owned == wire::sealed_owner(chunk));
          });
      torn |= !whole;
      if (whole && chunk.generation <= ring.tickets) continue;
      // The chunk that the header promises is missing, so drop the older chunks too, since they would follow a gap.
      floor = std::max(floor, ring.tickets - (ring.tickets - 1 - i) % ring.chunk_count);
      chunk = {};
    }

    uint64_t records = copy.rings[index].records, launches = copy.rings[index].launches;
    const wire::Chunk* oldest = nullptr;
    for (size_t i = 0; i < wanted.size(); ++i) {
      wire::Chunk& chunk = *chunk_at(i);
      if (chunk.generation <= floor && (chunk.owned & 1) == 0) chunk = {};
      records -= std::min<uint64_t>(records, chunk.records);
      launches -= std::min<uint64_t>(launches, chunk.launches);
      if (chunk.generation > floor && chunk.used >= sizeof(wire::Event) &&
          (oldest == nullptr || chunk.generation < oldest->generation)) {
        oldest = &chunk;
      }
    }
    ring.overwritten_records = records;
    ring.overwritten_launches = launches;
    if (index == wire::kCallRing && floor != 0) {
      copy.header.packed_complete_since =
          oldest != nullptr ? reinterpret_cast<const wire::Event*>(oldest + 1)->begin : UINT64_MAX;
    }
  }

  // Reads the file with the header and the rings replaced by their checked copies.
  size_t read_settled(const wire::Header& header, uint64_t offset, std::span<char> into) const {
    if (offset < sizeof header)
      return slice({reinterpret_cast<const char*>(&header), sizeof header}, offset).copy(into.data(), into.size());
    for (size_t index = 0; index < wire::kRingCount; ++index) {
      const wire::Ring& ring = header.rings[index];
      if (offset - ring.region.offset >= ring.region.size || ring.chunk_size == 0) continue;
      // The trace asks for whole chunks. One that was not read is blank.
      for (size_t done = 0; done < into.size(); done += ring.chunk_size) {
        const uint64_t number = (offset - ring.region.offset + done) / ring.chunk_size;
        const auto found = std::ranges::lower_bound(chunks_[index], number);
        const std::span<char> part = into.subspan(done, std::min<size_t>(into.size() - done, ring.chunk_size));
        if (found != chunks_[index].end() && *found == number)
          memcpy(part.data(), &rings_[index][(found - chunks_[index].begin()) * ring.chunk_size], part.size());
        else
          std::ranges::fill(part, 0);
      }
      return into.size();
    }
    return read_(offset, into);
  }

  bool torn = false;

 private:
  const ReadAt& read_;
  uint64_t length_;
  int retries_left_ = 20;
  std::vector<uint64_t> chunks_[wire::kRingCount];  // The indices of those in `rings_`.
  std::vector<char> rings_[wire::kRingCount];
};

}  // namespace

std::optional<Trace> read_copied_trace(const std::string& path, const ReadAt& read, uint64_t length,
                                       const std::function<Liveness(const wire::Header&)>& liveness_of, bool made_here,
                                       Tail tail) {
  CopiedTrace file(read, length);
  wire::CopyHeader copy{}, later{};
  if (!file.read_header(copy)) return std::nullopt;
  for (const wire::RingIndex index : {wire::kFailureRing, wire::kCollectiveRing, wire::kCallRing})
    file.read_ring(copy, index, tail);
  if (file.read_header(later)) copy.header.definitions_used = later.header.definitions_used;

  Liveness liveness = liveness_of(copy.header);
  // The writer ended while we read, so its last calls are missing. Treat it as alive, or it would seem to have been
  // killed earlier than it was.
  if (later.writer_gone != copy.writer_gone || later.header.ending != copy.header.ending) liveness = Liveness::kAlive;
  // Like a pack, a copy shows the process as it was at one moment, by the process's own clock.
  if (liveness == Liveness::kAlive) copy.header.packed_ns = std::max<int64_t>(copy.copied_ns, 1);
  Trace trace(
      path, [&](uint64_t offset, std::span<char> into) { return file.read_settled(copy.header, offset, into); }, length,
      [&](const wire::Header&) { return liveness; }, tail);
  trace.read_on_own_host = made_here || liveness == Liveness::kAlive;
  trace.damaged |= file.torn && copy.writer_gone != 0;
  return trace;
}

}  // namespace gputrace
