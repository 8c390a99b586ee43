// Making a trace smaller: in memory when there are thousands, and for packs.
#include <algorithm>
#include <bit>
#include <unordered_map>
#include <unordered_set>

#include "tracer/format/names.hpp"
#include "tracer/format/profile.hpp"
#include "tracer/format/results.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/format/totals.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

constexpr int kLastOfEachThread = 16;

bool lies_in(const std::vector<char>& bytes, const void* address) {
  return std::greater_equal<const void*>()(address, bytes.data()) &&
         std::less<const void*>()(address, bytes.data() + bytes.size());
}

template <class T>
void append(std::string& bytes, const T* items, size_t count = 1) {
  bytes.append(reinterpret_cast<const char*>(items), count * sizeof(T));
}

}  // namespace

Trace Trace::copy() const {
  Trace other(*this);
  for (std::vector<const Event*>* events : {&other.calls, &other.collectives}) {
    for (const Event*& event : *events) {
      if (!lies_in(definitions, event)) continue;
      event = reinterpret_cast<const Event*>(other.definitions.data() +
                                             (reinterpret_cast<const char*>(event) - definitions.data()));
    }
  }
  other.index_definitions();
  return other;
}

void Trace::drop_repeated_polls() {
  // By thread and handle: whether there was a poll before the last, and the place of the last.
  std::map<std::tuple<int32_t, uint64_t, uint64_t>, std::pair<bool, size_t>> runs;
  for (size_t index = 0; index < calls.size(); ++index) {
    const Event& event = *calls[index];
    const bool is_poll = event.kind == wire::Kind::kPollEvent || event.kind == wire::Kind::kPollStream;
    if (!is_poll || event.result != cuda_result::kNotReady) {
      if (event.kind != wire::Kind::kSelectDevice) runs.clear();
      continue;
    }
    const auto& handles = event.payload<wire::Handles>();
    const auto [run, is_first] = runs.try_emplace({event.thread, handles.stream, handles.object}, false, index);
    auto& [has_earlier, last] = run->second;
    if (is_first) continue;
    if (std::exchange(has_earlier, true)) calls[last] = nullptr;
    last = index;
  }
  std::erase(calls, nullptr);
}

void Trace::round_older_collectives(size_t exact) {
  constexpr double kLargestErrorNs = 500'000;
  const double ticks_allowed = kLargestErrorNs / header.clock.ns_per_tick;
  if (collectives.size() <= exact || !(ticks_allowed >= 1 && ticks_allowed < 1e9)) return;
  const uint64_t unit = std::bit_floor(static_cast<uint64_t>(ticks_allowed));
  // A kept copy is matched with its original by its time.
  std::unordered_set<uint64_t> kept;
  for (const auto& record : all<wire::KeptEvent>()) {
    if (const Event* event = event_in(record.tail)) kept.insert(event->begin);
  }
  // Among the calls that are left, times tell the order of the work on a stream.
  const uint64_t until = std::min(collectives[collectives.size() - exact]->begin, complete_since);
  uint64_t before = 0;
  for (const Event* stored : collectives) {
    auto& event = const_cast<Event&>(*stored);
    if (event.begin >= until) return;
    if (event.kind == wire::Kind::kCollective && event.result == 0 && event.begin > before &&
        !kept.contains(event.begin)) {
      const uint64_t gap = event.begin - before;
      event.end = event.begin = before + (gap < unit ? std::bit_floor(gap) : gap / unit * unit);
    }
    before = event.begin;
  }
}

void Trace::keep_latest(size_t most_calls, size_t most_collectives) {
  const auto reduce = [&](wire::RingIndex index, std::vector<const Event*>& events, size_t most) {
    if (events.size() <= most) return;
    const size_t first_whole = events.size() - most;
    if (index == wire::kCallRing && most != 0) complete_since = std::max(complete_since, events[first_whole]->begin);
    std::unordered_map<int32_t, int> seen;
    int32_t thread = 0;
    int* count = nullptr;
    std::vector<const Event*> chosen;
    size_t bytes = 0;
    for (size_t i = events.size(); i-- > 0;) {
      const Event* event = events[i];
      if (count == nullptr || thread != event->thread) {
        thread = event->thread;
        count = most != 0 && seen.size() < 256 ? &seen[thread] : nullptr;
      }
      const bool among_threads_last = count != nullptr && ++*count <= kLastOfEachThread;
      if (i >= first_whole || among_threads_last || event->failed() || !event->returned()) {
        chosen.push_back(event);
        bytes += event->size;
      } else if (!lies_in(definitions, event)) {
        ++header.rings[index].overwritten_records;
        header.rings[index].overwritten_launches += event->kind == wire::Kind::kLaunch ? 1 : 0;
      }
    }
    std::shared_ptr<char[]> storage(new char[bytes]);
    std::vector<const Event*> copies;
    char* next = storage.get();
    for (auto event = chosen.rbegin(); event != chosen.rend(); next += (*event++)->size) {
      copies.push_back(lies_in(definitions, *event) ? *event
                                                    : static_cast<const Event*>(memcpy(next, *event, (*event)->size)));
    }
    events = std::move(copies);
    rings_[index] = std::move(storage);
  };
  reduce(wire::kCallRing, calls, most_calls);
  reduce(wire::kCollectiveRing, collectives, most_collectives);
  if (spans.size() > most_calls) spans = {spans.end() - static_cast<ptrdiff_t>(most_calls), spans.end()};
  add_kept_events();
}

void Trace::blank_unused_frames() {
  std::vector<bool> used(definitions.size() / 8 + 1);
  std::unordered_set<wire::Id> late_used;
  const auto is_used = [&](wire::Id id) { return id < used.size() ? used[id] : late_used.contains(id); };
  const auto mark_stack = [&]<class Record>(wire::Id id) {
    while (const auto frame = is_used(id) ? std::nullopt : find<Record>(id)) {
      if (id < used.size())
        used[id] = true;
      else
        late_used.insert(id);
      id = frame->caller;
    }
  };
  const auto mark = [&](wire::Site site) {
    mark_stack.operator()<wire::NativeFrame>(site.native);
    mark_stack.operator()<wire::PythonFrame>(site.python);
  };
  for (const std::vector<const Event*>* events : {&calls, &collectives}) {
    for (const Event* event : *events) mark(event->site);
  }
  for (const Failure& failure : failures) mark(failure.head.site);
  for (const wire::Allocation& allocation : allocations) mark(allocation.site);
  for (const auto& record : all<wire::Communicator>()) mark(record.site);
  for (const auto& record : all<wire::Initialisation>()) mark(record.site);
  for (const auto& record : all<wire::MaskChange>()) mark(record.site);
  for (const auto& record : all<wire::MissingImport>()) mark(record.site);
  for (const auto& record : all<wire::ThreadStack>()) mark(record.site);
  for (const auto& record : all<wire::Passes>()) mark(record.site);
  for (const auto& record : all<wire::Loop>()) mark(record.head);
  for (const auto& record : all<wire::CollectiveSite>()) mark(record.site);
  for (const auto& record : all<wire::CaughtExceptions>()) mark({0, record.traceback});
  for (const auto& record : all<wire::ProcessGroup>()) mark(record.site);
  for (const auto& record : all<wire::GraphNode>()) mark(record.site);
  for (const auto& record : all<wire::MemoryTotal>()) mark(record.site);
  for (const auto& record : all<wire::PauseSamples>()) mark({0, record.stack});
  for (const auto& record : all<wire::TimeTotal>()) {
    mark(record.site);
    mark(record.before);
  }
  wire::Definition* padding = nullptr;  // The one that the record before this is part of.
  for_each_definition([&](wire::Id id, wire::Type type, std::span<char> body) {
    const bool is_frame = type == wire::Type::kNativeFrame || type == wire::Type::kPythonFrame;
    if (!(is_frame && !is_used(id)) && type != wire::Type::kChunkOwners && type != wire::Type::kPadding) return;
    std::ranges::fill(body, 0);
    if (wire::is_late(id)) return;
    auto* head = reinterpret_cast<wire::Definition*>(body.data()) - 1;
    if (padding == nullptr ||
        reinterpret_cast<char*>(padding) + wire::align8(padding->size) != reinterpret_cast<char*>(head)) {
      padding = head;
      *padding = {head->size, wire::Type::kPadding};
    } else {
      padding->size = wire::align8(padding->size) + std::exchange(*head, {}).size;
    }
  });
  header.chunk_owners = 0;
  index_definitions();
}

void Trace::add_definitions(std::string_view records) {
  // Kept events point into the definitions, which are about to move.
  for (std::vector<const Event*>* events : {&calls, &collectives})
    std::erase_if(*events, [&](const Event* event) { return lies_in(definitions, event); });
  definitions.resize(wire::align8(definitions.size()));
  definitions.insert(definitions.end(), records.begin(), records.end());

  index_definitions();
  add_kept_events();
}

std::string Trace::serialise() const {
  wire::Header packed = header;
  packed.chunk_owners = 0;
  std::string bytes(sizeof packed, '\0');
  const auto add_region = [&](std::string_view content) {
    const wire::Region region{bytes.size(), content.size()};
    bytes.append(content).resize(wire::align8(bytes.size()));
    return region;
  };
  packed.definitions = add_region({definitions.data(), definitions.size()});
  packed.definitions_used = definitions.size();
  const auto add_ring = [&](wire::RingIndex index, const std::string& records) {
    const wire::Chunk chunk{1, 0, static_cast<uint32_t>(records.size())};
    std::string content;
    append(content, &chunk);
    content.append(records).append(8, '\0');
    wire::Ring& ring = packed.rings[index];
    ring = {add_region(content),      static_cast<uint32_t>(content.size()), 1, 1, ring.overwritten_records,
            ring.overwritten_launches};
  };
  for (const auto& [index, events] :
       {std::pair(wire::kCallRing, &calls), std::pair(wire::kCollectiveRing, &collectives)}) {
    std::string records;
    for (const Event* event : *events) {
      if (!lies_in(definitions, event)) records.append(reinterpret_cast<const char*>(event), event->size);
    }
    if (index == wire::kCallRing) {
      for (Span span : spans) {
        span.size = sizeof span;
        append(records, &span);
      }
    }
    add_ring(index, records);
  }
  std::string records;
  for (const Failure& failure : failures) {
    wire::Failure head = failure.head;
    const std::string texts = failure.type + failure.message + failure.cell;
    head.size = wire::align8(sizeof head + failure.values.size() * sizeof(wire::Value) + texts.size());
    head.value_count = failure.values.size();
    head.type_size = failure.type.size();
    head.message_size = failure.message.size();
    head.cell_size = failure.cell.size();
    append(records, &head);
    append(records, failure.values.data(), failure.values.size());
    records.append(texts).resize(wire::align8(records.size()));
  }
  // A stump of a record, so that the copy of a damaged trace reads as damaged too.
  if (damaged) records.append(8, '\0');
  add_ring(wire::kFailureRing, records);
  packed.allocations =
      add_region({reinterpret_cast<const char*>(allocations.data()), allocations.size() * sizeof(wire::Allocation)});
  packed.allocation_slots_used = allocations.size();
  packed.file_size = std::min(bytes.size() + missing_bytes, wire::kLargestFile);
  packed.packed_ns = read_ns;
  packed.packed_liveness = static_cast<uint32_t>(liveness);
  packed.packed_on_own_host = read_on_own_host;
  packed.packed_complete_since = complete_since;
  memcpy(bytes.data(), &packed, sizeof packed);
  return bytes;
}

}  // namespace gputrace
