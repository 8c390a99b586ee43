#include "tracer/writer/trace_writer.hpp"

#include <fcntl.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/statfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

namespace gputrace {
namespace {

constexpr uint64_t kLargestPage = 64 << 10;
constexpr uint32_t kEventChunk = 4 << 10;
constexpr uint32_t kFailureChunk = 16 << 10;
constexpr uint64_t kSmallDefinitions = 192 << 10;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

void lay_out(wire::Header& header, uint64_t size) {
  uint64_t offset = wire::kHeaderSize;
  const auto take = [&](uint64_t bytes, uint64_t unit) {
    const wire::Region region{offset, bytes / unit * unit};
    offset += region.size;
    return region;
  };
  const auto take_ring = [&](uint64_t bytes, uint32_t chunk_size) {
    const wire::Region region = take(bytes, chunk_size);
    return wire::Ring{region, chunk_size, static_cast<uint32_t>(region.size / chunk_size)};
  };
  header.rings[wire::kFailureRing] = take_ring(std::clamp<uint64_t>(size / 16, 32 << 10, 256 << 10), kFailureChunk);
  header.definitions = take(size / 4, kEventChunk);
  header.allocations = take(size / 32, kEventChunk);
  header.rings[wire::kCollectiveRing] = take_ring(size / 4, kEventChunk);
  header.rings[wire::kCallRing] = take_ring(size - offset, kEventChunk);
}

// Stacks are many and can be done without, so they may not use up the room that communicators and errors need.
uint64_t share_for(wire::Type type, uint64_t capacity) {
  if (type == wire::Type::kNativeFrame) return capacity / 2;
  if (type == wire::Type::kPythonFrame || type == wire::Type::kKernel) return capacity / 4 * 3;
  if (type == wire::Type::kText || type == wire::Type::kLibrary) return capacity / 8 * 7;
  return capacity;
}

// A page without disk space behind it would raise SIGBUS. Btrfs needs fresh space for every write, unless told not to.
int reserve_space(int file, uint64_t length) {
  if (struct statfs system{}; fstatfs(file, &system) == 0 && system.f_type == BTRFS_SUPER_MAGIC) {
    int flags = 0;
    if (ioctl(file, FS_IOC_GETFLAGS, &flags) == 0) ioctl(file, FS_IOC_SETFLAGS, &(flags |= FS_NOCOW_FL));
  }
  int error = 0;
  do {
    error = posix_fallocate(file, 0, static_cast<off_t>(length));
  } while (error == EINTR);
  return error;
}

// Going over it would raise SIGXFSZ.
bool exceeds_file_size_limit(uint64_t length) {
  rlimit limit{};
  return getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < length;
}

}  // namespace

int write_fully(int file, const char* data, uint64_t size, uint64_t offset) {
  for (uint64_t done = 0; done < size;) {
    const ssize_t written = pwrite(file, data + done, size - done, static_cast<off_t>(offset + done));
    if (written == 0) return EIO;
    if (written < 0 && errno != EINTR) return errno;
    done += std::max<ssize_t>(written, 0);
  }
  return 0;
}

bool TraceWriter::is_laid_out(const wire::Header& header, uint64_t size) {
  if (size < kSmallestSize || size > wire::kLargestFile || size % kLargestPage != 0) return false;
  wire::Header expected{};
  lay_out(expected, size);
  const auto same = [](const wire::Region& a, const wire::Region& b) {
    return a.offset == b.offset && a.size == b.size;
  };
  return same(header.definitions, expected.definitions) && same(header.allocations, expected.allocations) &&
         std::equal(header.rings, header.rings + wire::kRingCount, expected.rings, [&](const auto& a, const auto& b) {
           return same(a.region, b.region) && a.chunk_size == b.chunk_size && a.chunk_count == b.chunk_count;
         });
}

bool TraceWriter::start(uint64_t size) {
  size_ = std::clamp(size, kSmallestSize, wire::kLargestFile) / kLargestPage * kLargestPage;
  void* memory = mmap(nullptr, size_, kReadWrite, kAnonymous, -1, 0);
  if (memory == MAP_FAILED) return false;
  base_ = static_cast<char*>(memory);
  memcpy(header().magic, wire::kMagic, sizeof wire::kMagic);
  header().version = wire::kVersion;
  header().definitions_used = sizeof(wire::Definition);  // No definition has the id zero.
  lay_out(header(), size_);
  calibration_.start(header().clock);
  return true;
}

uint64_t TraceWriter::length_of(Extent extent) const {
  if (extent == Extent::kFull) return size_;
  const wire::Region& definitions = header().definitions;
  const uint64_t end = definitions.offset + std::min(definitions.size, kSmallDefinitions);
  return (end + kLargestPage - 1) / kLargestPage * kLargestPage;
}

int TraceWriter::move_to(int file, Extent extent, bool may_grow) {
  const uint64_t length = may_grow ? size_ : length_of(extent);
  if (exceeds_file_size_limit(length)) return EFBIG;
  int error = reserve_space(file, length_of(extent));
  if (error != 0) return error;
  if (may_grow && ftruncate(file, static_cast<off_t>(length)) != 0) return errno;

  update_clock();
  error = write_fully(file, base_, header().definitions.offset + header().definitions_used, 0);
  if (error != 0) return error;
  // A failed MAP_FIXED may leave a hole, so map elsewhere first.
  void* mapping = mmap(nullptr, length, kReadWrite, MAP_SHARED, file, 0);
  if (mapping == MAP_FAILED) return errno;
  if (mremap(mapping, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, base_) == MAP_FAILED) {
    error = errno;
    munmap(mapping, length);
    return error;
  }
  header().file_size = length_of(extent);
  extent_ = extent;
  return 0;
}

int TraceWriter::grow(int file, Extent extent) {
  if (exceeds_file_size_limit(length_of(extent))) return EFBIG;
  if (const int error = reserve_space(file, length_of(extent)); error != 0) return error;
  store_release(header().file_size, length_of(extent));
  extent_ = extent;
  return 0;
}

void TraceWriter::abandon() {
  if (base_ != nullptr) static_cast<void>(mmap(base_, size_, kReadWrite, kAnonymous | MAP_FIXED, -1, 0));
}

char* TraceWriter::next_chunk(Cursor& cursor, wire::RingIndex ring_index) {
  wire::Ring& ring = header().rings[ring_index];
  // Taking a chunk can wait for a page fault while other threads lap the ring, so the thread keeps its last calls until
  // it has the new one. Only if all are owned does it try again without.
  const uint32_t attempts = cursor.chunk != nullptr ? 2 * ring.chunk_count : ring.chunk_count;
  for (uint32_t attempt = 0; attempt < attempts; ++attempt) {
    if (attempt == ring.chunk_count) cursor.release();
    const uint64_t ticket = std::atomic_ref(ring.tickets).fetch_add(1, std::memory_order_relaxed);
    char* start = base_ + ring.region.offset + ticket % ring.chunk_count * ring.chunk_size;
    auto* chunk = reinterpret_cast<wire::Chunk*>(start);
    if (std::atomic_ref(chunk->owned).exchange(1, std::memory_order_acquire) != 0) continue;

    // A reader that sees the same generation before and after its copy has a whole chunk.
    std::atomic_ref(chunk->generation).exchange(0);
    if (chunk->records != 0) {
      std::atomic_ref(ring.overwritten_records).fetch_add(chunk->records, std::memory_order_relaxed);
      std::atomic_ref(ring.overwritten_launches).fetch_add(chunk->launches, std::memory_order_relaxed);
    }
    chunk->used = chunk->records = chunk->launches = 0;
    store_release(chunk->generation, ticket + 1);
    if (ticket % 16 == 0 || ring_index != wire::kCallRing) update_clock();
    cursor.release();
    cursor = {chunk, start + sizeof(wire::Chunk), start + ring.chunk_size};
    return cursor.next;
  }
  count_drop(wire::kDropEvent);
  return nullptr;
}

wire::Id TraceWriter::append(wire::Type type, std::string_view head, std::string_view tail) {
  const wire::Region& region = header().definitions;
  const uint64_t capacity = extent_ == Extent::kFull ? region.size : std::min(region.size, kSmallDefinitions);
  const uint64_t size = sizeof(wire::Definition) + head.size() + tail.size();
  std::atomic_ref used(header().definitions_used);
  for (;;) {
    uint32_t offset = used.load();
    if (offset + wire::align8(size) > share_for(type, capacity)) {
      const bool is_frame = type == wire::Type::kNativeFrame || type == wire::Type::kPythonFrame;
      count_drop(is_frame ? wire::kDropStack : wire::kDropDefinition);
      return 0;
    }
    // Claiming the space and stating its size are one step, so a kill never leaves a hole that hides later records.
    wire::Definition* record = definition_at(offset);
    const wire::Id id = offset / 8;
    uint32_t rival_size = 0;
    const bool claimed = std::atomic_ref(record->size).compare_exchange_strong(rival_size, size);
    used.compare_exchange_strong(offset, offset + wire::align8(claimed ? size : rival_size));
    if (!claimed) continue;
    char* body = std::copy(head.begin(), head.end(), reinterpret_cast<char*>(record + 1));
    std::copy(tail.begin(), tail.end(), body);
    store_release(record->type, type);
    return id;
  }
}

}  // namespace gputrace
