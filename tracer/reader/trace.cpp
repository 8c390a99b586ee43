#include "tracer/reader/trace.hpp"

#include <fmt/core.h>
#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <memory>

#include "tracer/format/results.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

using wire::Kind;

// Faulting in a full ring one small page at a time takes longer than copying it.
void prefer_huge_pages(std::span<char> bytes) {
  constexpr size_t kHugePage = 2 << 20;
  void* start = bytes.data();
  size_t size = bytes.size();
  if (std::align(kHugePage, kHugePage, start, size) != nullptr) madvise(start, size - size % kHugePage, MADV_HUGEPAGE);
}

// How much of the region's first `wanted` bytes the file really has.
uint64_t available(const wire::Region& region, uint64_t wanted, uint64_t length) {
  return region.offset >= length ? 0 : std::min({wanted, region.size, length - region.offset});
}

uint64_t bytes_in_use(const wire::Ring& ring) {
  return std::min<uint64_t>(ring.tickets, ring.chunk_count) * ring.chunk_size;
}

// False if the header puts records where the file has no room. Throws if reading would take more than the file holds.
bool check_regions(const std::string& path, const wire::Header& header, uint64_t length) {
  uint64_t wanted = 0, present = 0;
  const auto add = [&](const wire::Region& region, uint64_t bytes) {
    wanted += std::min(bytes, wire::kLargestFile + 1);
    present += available(region, bytes, length);
  };
  for (const wire::Ring& ring : header.rings) add(ring.region, bytes_in_use(ring));
  add(header.definitions, header.definitions_used);
  add(header.allocations, header.allocation_slots_used * sizeof(wire::Allocation));
  if (present > length) throw InputError(fmt::format("{} has a damaged header: its regions overlap", path));
  return present == wanted;
}

// What a trace turns into on its way to another machine.
std::string_view wrapping_of(std::string_view start) {
  constexpr std::pair<std::string_view, std::string_view> kWrappings[] = {{"\x1f\x8b", "gzip"},
                                                                          {"PK\x03\x04", "zip"},
                                                                          {"\x28\xb5\x2f\xfd", "zstd"},
                                                                          {"\xfd\x37zXZ", "xz"},
                                                                          {"BZh", "bzip2"}};
  for (const auto& [magic, name] : kWrappings) {
    if (start.starts_with(magic)) return name;
  }
  return slice(start, 257).starts_with("ustar") ? "tar" : "";
}

// A chunk that its thread still owned when its turn came outlives the thread's later ones. What is left of each thread
// must be its newest calls without a hole, so such chunks count as overwritten. `order` is oldest first.
void drop_chunks_before_holes(std::string_view bytes, const std::vector<wire::Chunk>& chunks,
                              std::vector<size_t>& order, wire::Ring& ring) {
  struct History {
    uint16_t oldest_serial = 1;
    bool has_hole = false;
  };
  std::map<int32_t, History> threads;
  std::vector<size_t> unbroken;
  for (auto index = order.rbegin(); index != order.rend(); ++index) {
    const wire::Chunk& chunk = chunks[*index];
    const Event* first = event_in(slice(bytes, *index * ring.chunk_size + sizeof chunk, chunk.used));
    if (first != nullptr && first->thread != 0 && chunk.serial != 0) {
      History& history = threads[first->thread];
      // Before a thread's first chunk come those of an earlier thread with the same id.
      history.has_hole |= history.oldest_serial != 1 && history.oldest_serial != wire::serial_after(chunk.serial);
      history.oldest_serial = chunk.serial;
      if (history.has_hole) {
        ring.overwritten_records += chunk.records;
        ring.overwritten_launches += chunk.launches;
        continue;
      }
    }
    unbroken.push_back(*index);
  }
  order.assign(unbroken.rbegin(), unbroken.rend());
}

bool earlier(const Event* one, const Event* other) { return one->begin < other->begin; }

}  // namespace

const Event* event_in(std::string_view bytes) {
  if (bytes.size() < sizeof(Event)) return nullptr;
  const auto* event = reinterpret_cast<const Event*>(bytes.data());
  const bool sound = event->size % 8 == 0 && event->size <= bytes.size() &&
                     event->size >= sizeof(Event) + wire::facts_of(event->kind).payload_size;
  return sound ? event : nullptr;
}

std::span<const wire::Operand> Event::operands() const {
  if (kind != Kind::kLaunch || has(wire::kRefused)) return {};
  return {reinterpret_cast<const wire::Operand*>(&payload<wire::Launch>() + 1),
          (size - sizeof(Event) - sizeof(wire::Launch)) / sizeof(wire::Operand)};
}

const wire::LaunchLimits* Event::limits() const {
  const bool has_room = size >= sizeof(Event) + sizeof(wire::Launch) + sizeof(wire::LaunchLimits);
  if (!wire::carries<wire::Launch>(kind) || !has(wire::kRefused) || !has_room) return nullptr;
  return reinterpret_cast<const wire::LaunchLimits*>(&payload<wire::Launch>() + 1);
}

bool Event::failed() const {
  return returned() && result != 0 && result != (is_nccl() ? nccl_result::kInProgress : cuda_result::kNotReady);
}

wire::Header parse_header(const std::string& path, std::string_view start) {
  const std::string_view magic(wire::kMagic, sizeof wire::kMagic);
  if (start.empty()) throw InputError(fmt::format("{} is empty; was it copied in full, or was the disk full?", path));
  if (!magic.starts_with(start.substr(0, magic.size()))) {
    const std::string_view wrapping = wrapping_of(start);
    throw InputError(fmt::format("{} is not a gputrace trace{}", path,
                                 wrapping.empty() ? "" : fmt::format(" but a {} file; unpack it first", wrapping)));
  }
  wire::Header header{};
  memcpy(&header, start.data(), std::min(start.size(), sizeof header));
  if (header.version > wire::kVersion) {
    throw InputError(fmt::format("{} has trace format {}, but this gputrace reads only up to {}; upgrade gputrace",
                                 path, header.version, wire::kVersion));
  }
  if (start.size() < sizeof header) {
    throw InputError(fmt::format("{} is cut off after {} bytes, inside its header; copy it again", path, start.size()));
  }
  if (header.version == 0) throw InputError(fmt::format("{} has a damaged header", path));
  // So that differences of times cannot overflow.
  for (int64_t* time :
       {&header.clock.origin_ns, &header.clock.last_seen_ns, &header.identity.run_started_ns, &header.packed_ns}) {
    *time = std::clamp<int64_t>(*time, 0, 4'000'000'000'000'000'000);
  }
  return header;
}

Trace::Trace(std::string file_path, const ReadAt& read, uint64_t length,
             const std::function<Liveness(const wire::Header&)>& liveness_of)
    : path(std::move(file_path)) {
  char start[sizeof header];
  header = parse_header(path, {start, read(0, start)});
  liveness = liveness_of(header);
  // It may have ended in between, and then the header says how.
  header = parse_header(path, {start, read(0, start)});
  if (header.ending != wire::Ending::kNone) liveness = Liveness::kEnded;
  read_ns = header.packed_ns != 0
                ? header.packed_ns
                : std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
  damaged = header.file_size > wire::kLargestFile;
  missing_bytes = !damaged && header.file_size > length ? header.file_size - length : 0;
  length = std::min(length, wire::kLargestFile);
  damaged |= !check_regions(path, header, length) && missing_bytes == 0 && has(wire::kUsedGpu);
  complete_since = header.packed_complete_since;

  // Rings first: whatever an event refers to was defined before it.
  read_events(read, length, wire::kCallRing, calls);
  std::erase_if(calls, [&](const Event* event) {
    if (event->is_span()) spans.push_back({*event, event->payload<wire::Span>()});
    return event->is_span();
  });
  read_events(read, length, wire::kCollectiveRing, collectives);
  read_failures(read, length);
  launches = header.rings[wire::kCallRing].overwritten_launches +
             std::count_if(calls.begin(), calls.end(), [](const Event* event) { return event->kind == Kind::kLaunch; });

  allocations.resize(available(header.allocations, header.allocation_slots_used * sizeof(wire::Allocation), length) /
                     sizeof(wire::Allocation));
  read(header.allocations.offset,
       {reinterpret_cast<char*>(allocations.data()), allocations.size() * sizeof(wire::Allocation)});
  std::erase_if(allocations, [](const wire::Allocation& allocation) { return allocation.address == 0; });

  uint32_t used = header.definitions_used;
  if (liveness != Liveness::kEnded)
    read(offsetof(wire::Header, definitions_used), {reinterpret_cast<char*>(&used), sizeof used});
  definitions.resize(available(header.definitions, used, length));
  read(header.definitions.offset, definitions);
  move_late_definitions();
  index_definitions();
  if (has(wire::kReusedCommunicators)) reorder_communicators();
  add_kept_events();
}

std::vector<std::string_view> Trace::read_chunks(const ReadAt& read, uint64_t length, wire::RingIndex index) {
  const wire::Ring& ring = header.rings[index];
  if (ring.chunk_size <= sizeof(wire::Chunk) || ring.chunk_size % 8 != 0) {
    damaged = true;
    return {};
  }
  const uint64_t size = available(ring.region, bytes_in_use(ring), length);
  rings_[index].reset(new char[size]);
  const std::span<char> bytes(rings_[index].get(), size);
  prefer_huge_pages(bytes);
  const auto copy_and_list = [&](std::span<char> into) {
    std::vector<wire::Chunk> chunks;
    const size_t got = read(ring.region.offset, into);
    std::fill(into.begin() + got, into.end(), 0);
    for (size_t offset = 0; offset + sizeof(wire::Chunk) <= size; offset += ring.chunk_size) {
      chunks.push_back(*reinterpret_cast<const wire::Chunk*>(&into[offset]));
    }
    return chunks;
  };
  std::vector<wire::Chunk> chunks = copy_and_list(bytes);
  // With a live writer: what was committed before a copy began, in a chunk not reused by its end, is whole.
  if (liveness != Liveness::kEnded && header.packed_ns == 0) {
    copy_and_list(bytes);
    std::vector<char> scratch(size);
    const std::vector<wire::Chunk> after = copy_and_list(scratch);
    for (size_t i = 0; i < chunks.size(); ++i) {
      if (after[i].generation == chunks[i].generation) continue;
      header.rings[index].overwritten_records += std::max(chunks[i].records, 1U);
      chunks[i].generation = 0;
    }
  }

  std::vector<size_t> order;
  for (size_t i = 0; i < chunks.size(); ++i) {
    if (chunks[i].generation != 0) order.push_back(i);
  }
  // A thread that is stopped as it takes a chunk leaves one blank. More are pages that never reached the disk.
  constexpr size_t kMostBlank = 64;
  const size_t blank = chunks.size() - order.size();
  const bool lost_all = blank != 0 && order.empty() && header.ending == wire::Ending::kExited;
  damaged |= liveness == Liveness::kEnded && ring.overwritten_records == 0 && (blank > kMostBlank || lost_all);
  std::sort(order.begin(), order.end(),
            [&](size_t a, size_t b) { return chunks[a].generation < chunks[b].generation; });
  if (index != wire::kFailureRing && ring.tickets > ring.chunk_count)
    drop_chunks_before_holes({bytes.data(), size}, chunks, order, header.rings[index]);
  std::vector<std::string_view> contents;
  for (const size_t i : order) {
    damaged |= chunks[i].used > ring.chunk_size - sizeof(wire::Chunk);
    const std::string_view chunk = slice({bytes.data(), size}, i * ring.chunk_size, ring.chunk_size);
    contents.push_back(slice(chunk, sizeof(wire::Chunk), chunks[i].used));
    // An idle thread's chunk can be far older than the last lap.
    const bool starts_last_lap =
        ring.tickets > ring.chunk_count && chunks[i].generation > ring.tickets - ring.chunk_count;
    if (const Event* first = event_in(contents.back());
        index == wire::kCallRing && starts_last_lap && complete_since == 0 && first != nullptr) {
      complete_since = first->begin;
    }
  }
  if (index == wire::kCallRing) complete_since = std::max(complete_since, ring.overwritten_until);
  return contents;
}

void Trace::read_events(const ReadAt& read, uint64_t length, wire::RingIndex index, std::vector<const Event*>& events) {
  for (std::string_view chunk : read_chunks(read, length, index)) {
    while (const Event* event = event_in(chunk)) {
      events.push_back(event);
      chunk.remove_prefix(event->size);
    }
    // A launch states its new size just before its operands are committed.
    auto* last = reinterpret_cast<Event*>(const_cast<char*>(chunk.data()));
    if (chunk.size() == sizeof(Event) + sizeof(wire::Launch) && last->kind == Kind::kLaunch) {
      last->size = chunk.size();
      events.push_back(last);
    } else if (!chunk.empty() && missing_bytes == 0) {
      damaged = true;
    }
  }
  if (!std::is_sorted(events.begin(), events.end(), earlier)) std::stable_sort(events.begin(), events.end(), earlier);
}

void Trace::read_failures(const ReadAt& read, uint64_t length) {
  for (std::string_view chunk : read_chunks(read, length, wire::kFailureRing)) {
    while (chunk.size() >= sizeof(wire::Failure)) {
      Failure failure{};
      memcpy(&failure.head, chunk.data(), sizeof failure.head);
      const size_t value_bytes = failure.head.value_count * sizeof(wire::Value);
      if (failure.head.size > chunk.size() || failure.head.size < sizeof(wire::Failure) + value_bytes) break;
      std::string_view rest = slice(chunk.substr(0, failure.head.size), sizeof(wire::Failure));
      const auto take = [&](size_t size) { return slice(std::exchange(rest, slice(rest, size)), 0, size); };
      failure.values = Defined<wire::Text>{{}, 0, take(value_bytes)}.items<wire::Value>();
      failure.type = take(failure.head.type_size);
      failure.message = take(failure.head.message_size);
      failure.cell = take(failure.head.cell_size);
      chunk.remove_prefix(failure.head.size);
      failures.push_back(std::move(failure));
    }
    damaged |= !chunk.empty() && missing_bytes == 0;
  }
  rings_[wire::kFailureRing].reset();
}

void Trace::add_kept_events() {
  // For each ring: by time, and then by thread.
  std::map<uint64_t, std::map<int32_t, const Event*>> kept_calls, kept_collectives;
  size_t count = 0;
  for (const auto& kept : all<wire::KeptEvent>()) {
    const Event* event = event_in(kept.tail);
    if (event != nullptr && ++count <= limits::kKeptEvents)
      (event->is_nccl() ? kept_collectives : kept_calls)[event->begin].emplace(event->thread, event);
    else
      damaged = true;
  }
  for (const auto& [events, kept] : {std::pair(&calls, &kept_calls), std::pair(&collectives, &kept_collectives)}) {
    const auto known = static_cast<ptrdiff_t>(events->size());
    for (auto& [begin, by_thread] : *kept) {
      const auto same = std::equal_range(events->begin(), events->begin() + known, by_thread.begin()->second, earlier);
      for (auto event = same.first; event != same.second; ++event) by_thread.erase((*event)->thread);
      for (const auto& [thread, event] : by_thread) events->push_back(event);
    }
    std::inplace_merge(events->begin(), events->begin() + known, events->end(), earlier);
  }
}

int64_t Trace::time_ns(uint64_t ticks) const {
  constexpr double kLimit = 2e18;
  const double elapsed =
      static_cast<double>(static_cast<int64_t>(ticks - header.clock.origin_ticks)) * header.clock.ns_per_tick;
  return header.clock.origin_ns + (std::abs(elapsed) < kLimit ? static_cast<int64_t>(elapsed) : 0);
}

}  // namespace gputrace
