// The memory and the file under a trace, and where its regions lie in them.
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

#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

constexpr uint64_t kLargestPage = 64 << 10;
constexpr uint32_t kEventChunk = 4 << 10;
constexpr uint32_t kFailureChunk = 16 << 10;
constexpr uint32_t kSmallFailureChunk = 8 << 10;
constexpr wire::Ring kSmallFailureRing{{wire::kHeaderSize, uint64_t{2} * kSmallFailureChunk}, kSmallFailureChunk, 2};
// The same in a small and a full trace, so that ids and pointers stay valid.
constexpr uint64_t kDefinitionsOffset = wire::kHeaderSize + kSmallFailureRing.region.size;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

wire::Header full_layout(uint64_t size) {
  wire::Header header{};
  uint64_t offset = kDefinitionsOffset;
  const auto take = [&](uint64_t bytes, uint64_t unit) {
    const wire::Region region{offset, bytes / unit * unit};
    offset += region.size;
    return region;
  };
  const auto take_ring = [&](uint64_t bytes, uint32_t chunk_size) {
    const wire::Region region = take(bytes, chunk_size);
    return wire::Ring{region, chunk_size, static_cast<uint32_t>(region.size / chunk_size)};
  };
  header.definitions = take(size / 4, kEventChunk);
  header.rings[wire::kFailureRing] = take_ring(std::clamp<uint64_t>(size / 16, 32 << 10, 256 << 10), kFailureChunk);
  header.allocations = take(size / 32, kEventChunk);
  header.rings[wire::kCollectiveRing] = take_ring(size / 4, kEventChunk);
  header.rings[wire::kCallRing] = take_ring(size - offset, kEventChunk);
  return header;
}

// A reader may look at any moment, and finds a ring without tickets empty.
void move_failure_ring(char* base, wire::Ring& ring, const wire::Ring& larger) {
  const uint64_t count = std::min<uint64_t>(ring.tickets, ring.chunk_count);
  for (uint64_t place = 0; place < count; ++place) {
    const uint64_t ticket = ring.tickets - count + place;
    char* target = base + larger.region.offset + place * larger.chunk_size;
    memcpy(target, base + ring.region.offset + ticket % ring.chunk_count * ring.chunk_size, ring.chunk_size);
    reinterpret_cast<wire::Chunk*>(target)->generation = place + 1;
    reinterpret_cast<wire::Chunk*>(target)->owned = 0;
  }
  store_release(ring.tickets, 0);
  keep_later_stores_behind();
  ring.region = larger.region;
  ring.chunk_size = larger.chunk_size;
  ring.chunk_count = larger.chunk_count;
  store_release(ring.tickets, count);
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
  const wire::Header expected = full_layout(size);
  const auto same = [](const wire::Region& a, const wire::Region& b) {
    return a.offset == b.offset && a.size == b.size;
  };
  const auto same_ring = [&](const wire::Ring& a, const wire::Ring& b) {
    return same(a.region, b.region) && a.chunk_size == b.chunk_size && a.chunk_count == b.chunk_count;
  };
  for (const wire::RingIndex index : {wire::kFailureRing, wire::kCollectiveRing, wire::kCallRing}) {
    const bool is_small = index == wire::kFailureRing && same_ring(header.rings[index], kSmallFailureRing);
    if (!is_small && !same_ring(header.rings[index], expected.rings[index])) return false;
  }
  return same(header.definitions, expected.definitions) && same(header.allocations, expected.allocations);
}

// The array of Departures lies behind the trace, in the same mapping.
uint64_t TraceWriter::mapped_size() const { return reserved_size_ + reserved_size_ / kEventChunk * sizeof(Departure); }

TraceWriter::Departure& TraceWriter::departure_from(const wire::Chunk* chunk) const {
  const auto index = (reinterpret_cast<const char*>(chunk) - base_) / kEventChunk;
  return reinterpret_cast<Departure*>(base_ + reserved_size_)[index];
}

int TraceWriter::make_writable() const {
  return mprotect(base_ + reserved_size_, mapped_size() - reserved_size_, kReadWrite) == 0 ? 0 : errno;
}

bool TraceWriter::start(uint64_t size) {
  reserved_size_ = std::clamp(size, kSmallestSize, wire::kLargestFile) / kLargestPage * kLargestPage;
  // Only what can be written to counts against the process's data limit.
  void* memory = mmap(nullptr, mapped_size(), PROT_NONE, kAnonymous, -1, 0);
  if (memory == MAP_FAILED) return false;
  if (mprotect(memory, kSmallFileSize, kReadWrite) != 0) {
    munmap(memory, mapped_size());
    return false;
  }
  base_ = static_cast<char*>(memory);
  memcpy(header().magic, wire::kMagic, sizeof wire::kMagic);
  header().version = wire::kVersion;
  header().definitions_used = sizeof(wire::Definition);  // No definition has the id zero.
  header().rings[wire::kFailureRing] = kSmallFailureRing;
  ticket_limits_[wire::kFailureRing] = UINT64_MAX;
  definition_capacity_ = kSmallFileSize - kDefinitionsOffset;
  shrink(reserved_size_);
  calibration_.start(header().clock);
  return true;
}

void TraceWriter::shrink(uint64_t size) {
  size_ = std::clamp(size, kSmallestSize, reserved_size_) / kLargestPage * kLargestPage;
  const wire::Header layout = full_layout(size_);
  header().definitions.size = layout.definitions.size;
  if (header().definitions.offset == 0) header().definitions.offset = layout.definitions.offset;
  header().allocations = layout.allocations;
  for (const wire::RingIndex index : {wire::kCollectiveRing, wire::kCallRing})
    header().rings[index] = layout.rings[index];
}

int TraceWriter::prepare_file(int file, uint64_t length, uint64_t reserved) {
  if (exceeds_file_size_limit(length)) return EFBIG;
  if (const int error = reserve_space(file, reserved); error != 0) return error;
  return length == reserved || ftruncate(file, static_cast<off_t>(length)) == 0 ? 0 : errno;
}

int TraceWriter::copy_and_map(int file, uint64_t length) {
  update_clock();
  if (const int error = write_fully(file, base_, kDefinitionsOffset + header().definitions_used, 0); error != 0)
    return error;
  // A failed MAP_FIXED may leave a hole, so map elsewhere first.
  void* mapping = mmap(nullptr, length, kReadWrite, MAP_SHARED, file, 0);
  if (mapping == MAP_FAILED) return errno;
  if (mremap(mapping, length, length, MREMAP_MAYMOVE | MREMAP_FIXED, base_) != MAP_FAILED) return 0;
  const int error = errno;
  munmap(mapping, length);
  return error;
}

int TraceWriter::grow(int file, Extent extent) {
  if (const int error = prepare_file(file, length_of(extent), length_of(extent)); error != 0) return error;
  if (const int error = make_writable(); error != 0) return error;
  take_extent(extent);
  return 0;
}

void TraceWriter::take_extent(Extent extent) {
  store_release(header().file_size, length_of(extent));
  if (extent == Extent::kFull) {
    move_failure_ring(base_, header().rings[wire::kFailureRing], full_layout(size_).rings[wire::kFailureRing]);
    store_release(definition_capacity_, header().definitions.size);
    store_release(allocation_capacity_, header().allocations.size / sizeof(wire::Allocation));
    for (uint64_t& limit : ticket_limits_) store_release(limit, UINT64_MAX);
    clear_flag(wire::kOnlyProbed);
  }
  store_release(extent_, extent);
}

// Other threads may still be recording. So first lower the limits on what they may write, and only then free the space
// beyond them.
void TraceWriter::trim() {
  if (extent() != Extent::kFull || std::atomic_ref(is_trimmed_).exchange(true)) return;
  const auto keep_start_of = [&](const wire::Region& region, uint64_t bytes) {
    const uint64_t page = getpagesize();
    const uint64_t first = (region.offset + bytes + page - 1) / page * page;
    const uint64_t last = (region.offset + region.size) / page * page;
    if (first < last) madvise(base_ + first, last - first, MADV_REMOVE);
  };
  constexpr uint64_t kSpareBytes = 16 << 10, kSpareSlots = 16;
  for (size_t index = 0; index < wire::kRingCount; ++index) {
    wire::Ring& ring = header().rings[index];
    const std::atomic_ref tickets(ring.tickets);
    const uint64_t spare = kSpareBytes / ring.chunk_size;
    if (tickets + spare >= ring.chunk_count) continue;
    const uint64_t limit = tickets + spare;
    std::atomic_ref(ticket_limits_[index]).store(limit);
    keep_start_of(ring.region, std::max<uint64_t>(limit, tickets) * ring.chunk_size);
  }
  // Stacks may have half of the capacity.
  const std::atomic_ref defined(header().definitions_used);
  store_release(definition_capacity_, std::min(definition_capacity(), 2 * (defined + kSpareBytes)));
  keep_start_of(header().definitions, definition_capacity());
  store_release(allocation_capacity_, std::min(allocation_capacity(), header().allocation_slots_used + kSpareSlots));
  keep_start_of(header().allocations, allocation_capacity() * sizeof(wire::Allocation));
}

void TraceWriter::abandon() {
  if (base_ == nullptr) return;
  const uint64_t writable = extent_ == Extent::kFull ? mapped_size() : kSmallFileSize;
  static_cast<void>(mmap(base_, mapped_size(), PROT_NONE, kAnonymous | MAP_FIXED, -1, 0));
  mprotect(base_, writable, kReadWrite);
}

}  // namespace gputrace
