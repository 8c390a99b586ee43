#include "tracer/copy/mirror.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kPage = 4096;
constexpr int kMostAttempts = 100;

template <class T>
T current(const T& shared) {
  return load_acquire(const_cast<T&>(shared));
}

// Records are completed in place, and memcpy reads in any order. So copy until a comparison finds no change, which
// shows that the copy is consistent.
void copy_steadily(char* target, const char* source, size_t size) {
  for (int attempt = 0; attempt < kMostAttempts; ++attempt) {
    memcpy(target, source, size);
    std::atomic_thread_fence(std::memory_order_acquire);
    if (memcmp(target, source, size) == 0) return;
  }
}

const wire::Chunk& chunk_at(const char* start) { return *reinterpret_cast<const wire::Chunk*>(start); }

// A call's result is stored after its event, so the contents must be compared unless the chunk's thread has given it
// up.
bool is_up_to_date(const wire::Chunk& copy, const wire::Chunk& original, bool thoroughly) {
  if (copy.generation != current(original.generation)) return false;
  if (copy.generation == 0) return true;
  if (copy.used != current(original.used) || (copy.owned & 1) != current(original.owned)) return false;
  return ((copy.owned & 1) == 0 && !thoroughly) || memcmp(&copy + 1, &original + 1, copy.used) == 0;
}

uint64_t image_size(uint64_t size) { return size + size / kPage; }

}  // namespace

Mirror::Mirror(const char* trace, uint64_t size) : trace_(trace), size_(size) {
  void* memory =
      mmap(nullptr, image_size(size), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  image_ = memory != MAP_FAILED ? static_cast<char*>(memory) : nullptr;
}

Mirror::~Mirror() {
  if (image_ != nullptr) munmap(image_, image_size(size_));
}

void Mirror::start_over() {
  if (image_ != nullptr) madvise(image_, image_size(size_), MADV_DONTNEED);
  written_ = {};
}

bool& Mirror::is_unwritten(uint64_t offset) const { return reinterpret_cast<bool*>(image_ + size_)[offset / kPage]; }

// False if the chunk is being erased.
bool Mirror::take_chunk(uint64_t offset, uint32_t size) {
  const wire::Chunk& original = chunk_at(trace_ + offset);
  auto& copy = *reinterpret_cast<wire::Chunk*>(image_ + offset);
  // Ownership is read first: once it is given up, the rest is final.
  copy.generation = current(original.generation);
  copy.owned = current(original.owned) & 1;
  copy.used = std::min<uint32_t>(current(original.used), size - sizeof copy);
  copy.records = current(original.records);
  copy.launches = current(original.launches);
  copy.serial = current(original.serial);
  copy_steadily(image_ + offset + sizeof copy, trace_ + offset + sizeof copy, copy.used);
  std::atomic_thread_fence(std::memory_order_acquire);
  if (copy.generation == 0 || copy.generation != current(original.generation))
    copy = {};
  else
    copy.owned = wire::sealed_owner(copy);
  for (uint64_t done = 0; done < sizeof copy + copy.used; done += kPage) is_unwritten(offset + done) = true;
  return copy.generation != 0;
}

// The copy is a smaller ring: the newest chunks without a gap, and the last calls of threads that have gone quiet.
void Mirror::take_ring(wire::RingIndex index, uint64_t budget, wire::CopyHeader& next) {
  const wire::Ring& ring = next.header.rings[index];
  const uint64_t& tickets_now = reinterpret_cast<const wire::Header*>(trace_)->rings[index].tickets;
  const bool ending = next.writer_gone != 0 || next.header.ending != wire::Ending::kNone;
  auto& state = next.rings[index];
  state = {0, ring.overwritten_records, ring.overwritten_launches};
  for (uint64_t age = 0; age < std::min<uint64_t>(ring.tickets, ring.chunk_count); ++age) {
    const uint64_t ticket = ring.tickets - 1 - age;
    const uint64_t offset = ring.region.offset + ticket % ring.chunk_count * ring.chunk_size;
    const wire::Chunk &original = chunk_at(trace_ + offset), &copy = chunk_at(image_ + offset);
    const wire::Chunk* counted = &copy;
    if (!is_up_to_date(copy, original, ending)) {
      const bool is_owned = current(original.owned) != 0 || (copy.owned & 1) != 0;
      if (state.floor == 0 && budget < ring.chunk_size) {
        state.floor = ticket + 1;
        caught_up_ = false;
      }
      if (state.floor == 0 || is_owned) {
        budget -= std::min<uint64_t>(budget, ring.chunk_size);
        const bool lapped = take_chunk(offset, ring.chunk_size) ? copy.generation > ring.tickets
                                                                : current(tickets_now) > ticket + ring.chunk_count;
        if (lapped && state.floor == 0) state.floor = ticket + 1;
      } else {
        counted = &original;
      }
    }
    state.records += current(counted->records);
    state.launches += current(counted->launches);
  }
}

void Mirror::take_pages(uint64_t offset, uint64_t size) {
  for (const uint64_t end = offset + size; offset < end; offset += kPage) {
    if (memcmp(image_ + offset, trace_ + offset, kPage) == 0) continue;
    copy_steadily(image_ + offset, trace_ + offset, kPage);
    is_unwritten(offset) = true;
  }
}

int Mirror::write_changes(int file, uint64_t offset, uint64_t size) {
  for (const uint64_t end = offset + size; offset < end; offset += kPage) {
    const uint64_t first = offset;
    while (offset < end && is_unwritten(offset)) offset += kPage;
    if (offset == first) continue;
    needs_flush_ = true;
    if (const int error = write_fully(file, image_ + first, offset - first, first); error != 0) return error;
  }
  return 0;
}

// A network file system sends nothing, and reports no error, until it is asked to.
int Mirror::flush(int file) {
  if (needs_flush_ && fdatasync(file) != 0 && errno != EINVAL && errno != ENOSYS) return errno;
  needs_flush_ = false;
  return 0;
}

// Flushes first, so that the header arrives only after all that it describes.
int Mirror::write_header(int file, const wire::CopyHeader& next) {
  if (const int error = flush(file); error != 0) return error;
  auto& copy = *reinterpret_cast<wire::CopyHeader*>(image_);
  memcpy(&copy, &next, sizeof copy);
  copy.checksum = wire::checksum_of(copy);
  needs_flush_ = true;
  if (const int error = write_fully(file, image_, kPage, 0); error != 0) return error;
  written_ = next;
  return flush(file);
}

int Mirror::update(int file, uint64_t budget, bool writer_gone) {
  if (image_ == nullptr) return ENOMEM;
  wire::CopyHeader next{.magic = wire::kCopyMagic, .copied_ns = clock_ns(CLOCK_REALTIME), .writer_gone = writer_gone};
  wire::Header& header = next.header;
  copy_steadily(reinterpret_cast<char*>(&header), trace_, sizeof header);
  header.flags &= ~wire::kLockedWhileLive;
  caught_up_ = true;
  // Everything is read before anything is written, so that a slow file system does not spread the snapshot over time.
  for (const wire::RingIndex index : {wire::kFailureRing, wire::kCollectiveRing, wire::kCallRing})
    take_ring(index, budget, next);
  // Definitions are read after the rings, since whatever an event refers to was defined before it.
  const auto& live = *reinterpret_cast<const wire::Header*>(trace_);
  header.allocation_slots_used = current(live.allocation_slots_used);
  take_pages(header.allocations.offset,
             std::min(header.allocations.size, header.allocation_slots_used * sizeof(wire::Allocation)));
  header.definitions_used = current(live.definitions_used);
  take_pages(header.definitions.offset, std::min<uint64_t>(header.definitions.size, header.definitions_used));

  if (header.file_size != written_.header.file_size && ftruncate(file, static_cast<off_t>(header.file_size)) != 0)
    return errno;
  int error = write_changes(file, header.definitions.offset, header.definitions.size);
  if (error == 0 && written_.magic != 0 && header.definitions_used != written_.header.definitions_used) {
    wire::CopyHeader interim = written_;
    interim.header.definitions_used = header.definitions_used;
    error = write_header(file, interim);
  }
  const uint64_t after = header.definitions.offset + header.definitions.size;
  if (error == 0) error = write_changes(file, wire::kHeaderSize, header.definitions.offset - wire::kHeaderSize);
  if (error == 0) error = write_changes(file, after, size_ - after);
  if (error == 0) error = write_header(file, next);
  if (error == 0) memset(image_ + size_, 0, size_ / kPage);
  return error;
}

}  // namespace gputrace
