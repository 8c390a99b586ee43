// Makes traces, sound or not, record by record.
#pragma once

#include "tracer/reader/trace.hpp"

namespace gputrace {

class TraceBuilder {
 public:
  TraceBuilder() {
    memcpy(header.magic, wire::kMagic, sizeof header.magic);
    header.identity = {.nonce = 1, .pid = 1, .rank = -1, .local_rank = -1, .world_size = -1};
    for (wire::Ring& ring : header.rings) ring.chunk_size = 4096;
  }

  wire::Id next_id() const { return definitions_.size() / 8; }

  template <class Record>
  wire::Id define(const Record& record, std::string_view tail = {}) {
    const wire::Id id = next_id();
    const size_t head = std::is_empty_v<Record> ? 0 : sizeof record;
    const wire::Definition start{static_cast<uint32_t>(sizeof start + head + tail.size()), Record::kType};
    definitions_.append(reinterpret_cast<const char*>(&start), sizeof start);
    definitions_.append(reinterpret_cast<const char*>(&record), head).append(tail);
    definitions_.resize(wire::align8(definitions_.size()));
    return id;
  }
  wire::Id text(std::string_view content) { return define(wire::Text{}, content); }

  Trace build() {
    header.definitions = {sizeof header, definitions_.size()};
    header.definitions_used = definitions_.size();
    header.file_size = sizeof header + definitions_.size();
    return read(std::string(reinterpret_cast<const char*>(&header), sizeof header) + definitions_);
  }

  static Trace read(const std::string& bytes) {
    return {"built", [&](uint64_t at, std::span<char> into) { return slice(bytes, at).copy(into.data(), into.size()); },
            bytes.size(), [](const wire::Header&) { return Liveness::kEnded; }};
  }

  wire::Header header{.version = wire::kVersion, .flags = wire::kUsedGpu};

 private:
  std::string definitions_ = std::string(sizeof(wire::Definition), '\0');
};

}  // namespace gputrace
