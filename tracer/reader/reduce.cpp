// Making a trace smaller: in memory when there are thousands, and for packs.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "tracer/format/names.hpp"
#include "tracer/format/profile.hpp"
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

void Trace::keep_latest(size_t most_calls, size_t most_collectives) {
  const auto reduce = [&](wire::RingIndex index, std::vector<const Event*>& events, size_t most) {
    if (events.size() <= most) return;
    const size_t first_whole = events.size() - most;
    if (index == wire::kCallRing && most != 0) complete_since = std::max(complete_since, events[first_whole]->begin);
    std::unordered_map<int32_t, int> seen;
    std::vector<const Event*> chosen;
    size_t bytes = 0;
    for (size_t i = events.size(); i-- > 0;) {
      const Event* event = events[i];
      const bool among_threads_last = most != 0 && seen.size() < 256 && ++seen[event->thread] <= kLastOfEachThread;
      if (i >= first_whole || among_threads_last || event->failed() || !event->returned()) {
        chosen.push_back(event);
        bytes += event->size;
      } else if (!lies_in(definitions, event)) {
        ++header.rings[index].overwritten_records;
        header.rings[index].overwritten_launches += event->kind == wire::Kind::kLaunch ? 1 : 0;
      }
    }
    std::unique_ptr<char[]> storage(new char[bytes]);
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
  std::unordered_set<wire::Id> used;
  const auto mark_stack = [&]<class Record>(wire::Id id) {
    for (auto frame = find<Record>(id); frame && used.insert(frame->id).second;) frame = find<Record>(frame->caller);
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
  for_each_definition([&](wire::Id id, wire::Type type, std::span<char> body) {
    if ((type == wire::Type::kNativeFrame || type == wire::Type::kPythonFrame) && !used.contains(id))
      std::fill(body.begin(), body.end(), 0);
  });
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
  std::string bytes(sizeof packed, '\0');
  const auto add_region = [&](std::string_view content) {
    const wire::Region region{bytes.size(), content.size()};
    bytes.append(content).resize(wire::align8(bytes.size()));
    return region;
  };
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
  packed.definitions = add_region({definitions.data(), definitions.size()});
  packed.definitions_used = definitions.size();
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
