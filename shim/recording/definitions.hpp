// Definitions of which a job can make any number: texts, frames, kernels and the like.
//
// Once their share of the trace is used up, they go into the collective ring. Such a late definition is overwritten in
// time, so its id goes stale well before that, and whoever remembers the id must then define the thing again.
#pragma once

#include "shim/recording/session.hpp"

namespace gputrace::shim {

// So bits 29 and 31 are clear in every id.
inline constexpr wire::Id kLateIds = 1 << 29;

wire::Id define_late(const wire::Definition& head, std::string_view fields, std::string_view tail);
bool late_id_is_stale(wire::Id id);

// Zero if there is no room, which is only so in a small trace.
template <class Record>
wire::Id define(const Record& record, std::string_view tail = {}) {
  const wire::Id id = session.writer.try_define(record, tail);
  return id != 0 ? id : define_late(wire::definition_of<Record>(0), struct_bytes(record), tail);
}

[[gnu::always_inline]] inline bool is_stale(wire::Id id) {
  return __builtin_expect(wire::is_late(id), 0) && late_id_is_stale(id);
}

// The ids of what has been defined, by a hash of its content.
template <size_t kCapacity>
class KnownIds {
 public:
  template <class Define>
  wire::Id find_or(uint64_t hash, Define define_it) {
    if (const wire::Id known = lasting_.find(hash)) return known;
    auto* recent = recent_.if_present();
    if (const wire::Id known = recent != nullptr ? recent->find(hash) : 0; known != 0 && !is_stale(known)) return known;
    const wire::Id id = define_it();
    if (!wire::is_late(id) && lasting_.set(hash, id)) return id;
    if (recent = recent_.for_writing(); recent != nullptr) recent->set(hash, id);
    return id;
  }

 private:
  WordMap<wire::Id, kCapacity> lasting_;
  Mapped<Cache<1 << 16>, 1> recent_;
};

// Defines each text once.
wire::Id text_id(std::string_view text);

}  // namespace gputrace::shim
