// One process's trace, copied into memory. Everything is checked on the way in, so a damaged file is safe to read.
#pragma once

#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "tracer/format/definitions.hpp"
#include "tracer/format/events.hpp"
#include "tracer/format/failures.hpp"
#include "tracer/format/text.hpp"
#include "tracer/inspect/process_status.hpp"
#include "tracer/reader/tail.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {

// A checked event, with room behind it for the payload of its kind.
struct Event : wire::Event {
  template <class Payload>
  const Payload& payload() const {
    return *reinterpret_cast<const Payload*>(this + 1);
  }
  std::span<const wire::Operand> operands() const;
  // Null unless it asked too much of the GPU, or may have.
  const wire::LaunchLimits* limits() const;
  bool returned() const { return result != wire::kNotReturned; }
  bool has(wire::EventFlags flag) const { return (flags & flag) != 0; }
  bool has_handles() const { return wire::carries<wire::Handles>(kind); }
  bool has_ordinals() const { return wire::carries<wire::Ordinals>(kind); }
  // The payload starts with the id of a communicator.
  bool has_communicator() const { return wire::carries<wire::CommunicatorCall, wire::Collective>(kind); }
  bool is_span() const { return wire::carries<wire::Span>(kind); }
  bool is_nccl() const { return api >> 8 == 2; }
  bool is_runtime() const { return api >> 8 == 0; }
  bool failed() const;
};

// Null unless the bytes start with a whole event.
const Event* event_in(std::string_view bytes);

// A kernel's run or the edge of a range. These share the call ring, but are no calls, so rules do not meet them there.
struct Span : wire::Event, wire::Span {};

struct Failure {
  wire::Failure head;
  std::vector<wire::Value> values;
  std::string type;
  std::string message;
  std::string cell;
};

template <class Record>
struct Defined : Record {
  wire::Id id;
  std::string_view tail;

  template <class Item>
  std::vector<Item> items() const {
    std::vector<Item> result(tail.size() / sizeof(Item));
    if (!result.empty()) memcpy(result.data(), tail.data(), result.size() * sizeof(Item));
    return result;
  }
};

class Trace {
 public:
  // Throws InputError if not even the header can be used.
  Trace(std::string path, const ReadAt& read, uint64_t length,
        const std::function<Liveness(const wire::Header&)>& liveness_of, Tail tail = {});
  Trace(Trace&&) = default;
  Trace& operator=(Trace&&) = default;
  // The copy shares the events' memory with this one.
  Trace copy() const;

  template <class Record>
  std::optional<Defined<Record>> find(wire::Id id) const {
    const wire::Definition* stored = definition_at(id);
    if (stored == nullptr || stored->type != Record::kType) return std::nullopt;
    const std::string_view body(reinterpret_cast<const char*>(stored + 1), stored->size - sizeof *stored);
    const size_t struct_size = wire::stored_struct_size<Record>(*stored);
    if (body.size() < struct_size) return std::nullopt;
    Defined<Record> record{{}, id, body.substr(struct_size)};
    if constexpr (!std::is_empty_v<Record>)
      memcpy(static_cast<Record*>(&record), body.data(), std::min(struct_size, sizeof(Record)));
    return record;
  }

  // Not for texts and frames, which are only reached by id.
  template <class Record>
  std::vector<Defined<Record>> all() const {
    std::vector<Defined<Record>> records;
    for (const auto& [type, id] : listed_) {
      if (type != Record::kType) continue;
      if (auto record = find<Record>(id)) records.push_back(*record);
    }
    return records;
  }

  // Ascending.
  const std::vector<wire::Id>& frame_ids() const { return frame_ids_; }
  std::string_view text(wire::Id id) const;
  std::string_view api_name(const Event& event) const;
  int64_t time_ns(uint64_t ticks) const;
  bool has(wire::HeaderFlags flag) const { return (header.flags & flag) != 0; }

  // Frees all but the newest events, each thread's last few, and those that the writer kept.
  void keep_latest(size_t most_calls, size_t most_collectives);
  // Drops the polls that lie between two others with the same answer of "not ready".
  void drop_repeated_polls();
  // Makes the times of all but the newest collectives less exact, by under a millisecond, so that they compress well.
  void round_older_collectives(size_t exact);
  // Turns the frames that nothing refers to any more into padding, which compresses to nothing and keeps all ids valid.
  void blank_unused_frames();
  // False if it met a damaged record.
  bool for_each_definition(const std::function<void(wire::Id, wire::Type, std::span<char> body)>& visit);
  // Appends whole records. The first gets the id of the present end, rounded up to 8 bytes.
  void add_definitions(std::string_view records);
  // A trace file that holds just what this one now does.
  std::string serialise() const;

  std::string path;
  wire::Header header{};
  Liveness liveness = Liveness::kUnknown;
  int64_t read_ns = 0;            // When the copy was made, or the pack.
  bool read_on_own_host = false;  // So read_ns is by the writer's clock.
  uint64_t missing_bytes = 0;
  bool damaged = false;
  uint64_t launches = 0;
  std::vector<char> definitions;
  std::vector<wire::Allocation> allocations;
  std::vector<Failure> failures;
  // Oldest first. Between the kept events and `complete_since`, calls are missing.
  std::vector<const Event*> calls;
  std::vector<const Event*> collectives;  // With the other NCCL calls.
  std::vector<Span> spans;
  uint64_t complete_since = 0;

 private:
  Trace(const Trace&) = default;

  // Null unless a whole record lies there.
  const wire::Definition* definition_at(wire::Id id) const;
  void move_late_definitions();
  void reorder_communicators();
  void index_definitions();
  std::vector<std::string_view> read_chunks(const ReadAt& read, uint64_t length, wire::RingIndex index, Tail tail);
  void read_events(const ReadAt& read, uint64_t length, wire::RingIndex index, Tail tail,
                   std::vector<const Event*>& events);
  void read_failures(const ReadAt& read, uint64_t length);
  void add_kept_events();

  std::vector<std::pair<wire::Type, wire::Id>> listed_;
  std::vector<wire::Id> frame_ids_;
  std::map<wire::Id, size_t> late_offsets_;
  std::string_view api_names_;
  std::vector<uint32_t> api_name_starts_;
  std::shared_ptr<char[]> rings_[wire::kRingCount];
};

// Throws InputError unless the bytes start a trace that this version can read.
wire::Header parse_header(const std::string& path, std::string_view start);

}  // namespace gputrace
