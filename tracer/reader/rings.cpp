// Reading a trace's rings, whole or only their ends, while their writer may be alive.
#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "tracer/reader/limits.hpp"
#include "tracer/reader/trace.hpp"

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

// What was not read counts as overwritten. The chunks' owners have counted all that was ever written.
void count_unread(const RingEnd& end, const std::vector<wire::Chunk>& chunks, const std::vector<size_t>& order,
                  wire::Ring& ring) {
  uint64_t records = 0, launches = 0;
  for (const wire::ChunkOwner& owner : end.owners) {
    records += owner.records;
    launches += owner.launches;
  }
  for (const size_t index : order) {
    // The owners' counts leave out the chunks that they are still filling.
    if (std::ranges::count(end.owners, end.chunks[index] + 1, &wire::ChunkOwner::chunk) != 0) continue;
    records -= std::min<uint64_t>(records, chunks[index].records);
    launches -= std::min<uint64_t>(launches, chunks[index].launches);
  }
  ring.overwritten_records = std::max<uint64_t>(records, 1);
  ring.overwritten_launches = launches;
}

// The tick from which the tail holds every call of every active thread. It can be later than the tail's first event,
// since a thread may still have been filling an older chunk, which was not read.
uint64_t start_of_all_threads(const std::vector<std::string_view>& contents, const std::vector<wire::Chunk>& chunks,
                              const std::vector<size_t>& order, uint64_t first_ticket) {
  std::set<int32_t> threads;
  uint64_t start = 0;
  for (size_t place = 0; place < order.size(); ++place) {
    const wire::Chunk& chunk = chunks[order[place]];
    const Event* first = event_in(contents[place]);
    if (first == nullptr) continue;
    const bool lacks_earlier = threads.insert(first->thread).second && chunk.serial != 1;
    if (chunk.generation > first_ticket && (start == 0 || lacks_earlier)) start = std::max(start, first->begin);
  }
  return start;
}

constexpr auto earlier = [](const Event* one, const Event* other) { return one->begin < other->begin; };

// Each thread's events are in order already, so they are parted by thread and merged.
void sort_by_time(std::vector<const Event*>& events) {
  constexpr size_t kMostMerged = 16;
  if (std::is_sorted(events.begin(), events.end(), earlier)) return;
  std::vector<std::vector<const Event*>> by_thread;
  size_t own = 0;
  for (const Event* event : events) {
    if (by_thread.empty() || by_thread[own].front()->thread != event->thread) {
      for (own = 0; own < by_thread.size() && by_thread[own].front()->thread != event->thread;) ++own;
      if (own == by_thread.size()) by_thread.emplace_back();
    }
    if (own == kMostMerged || (!by_thread[own].empty() && earlier(event, by_thread[own].back())))
      return std::stable_sort(events.begin(), events.end(), earlier);
    by_thread[own].push_back(event);
  }
  std::ranges::stable_sort(by_thread, {}, [](const auto& part) { return part.size(); });
  events.clear();
  for (const std::vector<const Event*>& part : by_thread) {
    const auto middle = events.insert(events.end(), part.begin(), part.end());
    std::inplace_merge(events.begin(), middle, events.end(), earlier);
  }
}

}  // namespace

std::vector<std::string_view> Trace::read_chunks(const ReadAt& read, uint64_t length, wire::RingIndex index,
                                                 Tail tail) {
  const wire::Ring& ring = header.rings[index];
  if (ring.chunk_size <= sizeof(wire::Chunk) || ring.chunk_size % 8 != 0) {
    damaged = true;
    return {};
  }
  const uint64_t present = available(ring.region, bytes_in_use(ring), length);
  const RingEnd end = find_ring_end(read, header, index, (present + ring.chunk_size - 1) / ring.chunk_size, tail);
  const uint64_t size = std::min<uint64_t>(present, end.chunks.size() * ring.chunk_size);
  rings_[index].reset(new char[size]);
  const std::span<char> bytes(rings_[index].get(), size);
  prefer_huge_pages(bytes);
  const auto copy_and_list = [&](std::span<char> into) {
    std::vector<wire::Chunk> chunks;
    gather_chunks(read, ring, end.chunks, into);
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
  const uint64_t first_ticket =
      std::max(end.first_ticket, ring.tickets - std::min<uint64_t>(ring.tickets, ring.chunk_count));
  if (index != wire::kFailureRing && first_ticket != 0)
    drop_chunks_before_holes({bytes.data(), size}, chunks, order, header.rings[index]);
  if (end.first_ticket != 0) {
    header.flags |= wire::kIsShortened;
    count_unread(end, chunks, order, header.rings[index]);
  }
  std::vector<std::string_view> contents;
  for (const size_t i : order) {
    damaged |= chunks[i].used > ring.chunk_size - sizeof(wire::Chunk);
    const std::string_view chunk = slice({bytes.data(), size}, i * ring.chunk_size, ring.chunk_size);
    contents.push_back(slice(chunk, sizeof(wire::Chunk), chunks[i].used));
    // An idle thread's chunk can be far older than the last lap.
    const bool starts_last_lap = first_ticket != 0 && chunks[i].generation > first_ticket;
    if (const Event* first = event_in(contents.back());
        index == wire::kCallRing && starts_last_lap && complete_since == 0 && first != nullptr) {
      complete_since = first->begin;
    }
  }
  if (index == wire::kCallRing) complete_since = std::max(complete_since, ring.overwritten_until);
  if (end.first_ticket != 0) {
    uint64_t& since = index == wire::kCallRing ? complete_since : header.rings[index].overwritten_until;
    since = std::max(since, start_of_all_threads(contents, chunks, order, first_ticket));
  }
  return contents;
}

void Trace::read_events(const ReadAt& read, uint64_t length, wire::RingIndex index, Tail tail,
                        std::vector<const Event*>& events) {
  for (std::string_view chunk : read_chunks(read, length, index, tail)) {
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
  sort_by_time(events);
}

void Trace::read_failures(const ReadAt& read, uint64_t length) {
  for (std::string_view chunk : read_chunks(read, length, wire::kFailureRing, {})) {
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

}  // namespace gputrace
