#include "shim/recording/definitions.hpp"

#include <algorithm>
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {
namespace {

// Late definitions come in generations, each of which lasts for a third of the ring's lap. One refers only to others of
// its generation, and a chunk is kept for half a lap at least, so a call's definitions outlive the call.
struct LateDefinitions {
  Lock lock;
  Cursor cursor;
  uint32_t count;
  std::atomic<uint32_t> first_of_generation;
  std::atomic<uint64_t> generation_ticket;
};
PER_TRACE(LateDefinitions, late);

using Texts = KnownIds<1 << 15>;
PER_TRACE(Texts, texts);

uint64_t present_ticket() { return load_acquire(session.writer.header().rings[wire::kCollectiveRing].tickets); }

bool generation_is_over() {
  return present_ticket() - late.generation_ticket >
         session.writer.header().rings[wire::kCollectiveRing].chunk_count / 3;
}

void begin_generation_if_due() {
  if (!generation_is_over()) return;
  late.first_of_generation = late.count;
  late.generation_ticket = present_ticket();
}

}  // namespace

wire::Id define_late(const wire::Definition& head, std::string_view fields, std::string_view tail) {
  constexpr size_t kHeads = sizeof(wire::Event) + sizeof(wire::Late);
  const Holding holding(late.lock);
  const size_t room = session.writer.header().rings[wire::kCollectiveRing].chunk_size - sizeof(wire::Chunk) - kHeads;
  tail = slice(tail, 0, room - head.size);
  const uint32_t size = head.size + tail.size();
  const auto event_size = static_cast<uint16_t>(wire::align8(kHeads + size));
  if (holding) begin_generation_if_due();
  char* place = holding ? session.writer.reserve(late.cursor, wire::kCollectiveRing, event_size) : nullptr;
  if (place == nullptr) {
    session.writer.count_drop(wire::kDropStack);
    return 0;
  }
  const wire::Id id = wire::kFirstLateId + late.count++ % kLateIds;
  auto* event = new (place) wire::Event{.size = event_size, .kind = wire::Kind::kDefinition, .begin = ticks()};
  auto* wrapper = new (event + 1) wire::Late{{}, id};
  auto* definition = new (wrapper + 1) wire::Definition{size, head.type, head.grown_size};
  std::ranges::copy(tail, std::ranges::copy(fields, reinterpret_cast<char*>(definition + 1)).out);
  // It is no call, so it does not count among the chunk's records.
  late.cursor.extend(event_size);
  return id;
}

bool late_id_is_stale(wire::Id id) {
  const uint32_t since_first = (id - late.first_of_generation) % kLateIds;
  return since_first >= kLateIds / 2 || generation_is_over();
}

wire::Id text_id(std::string_view text) {
  return texts.find_or(hash_text(text), [&] { return define(wire::Text{}, text); });
}

}  // namespace gputrace::shim
