// Definitions to be appended to a trace. Equal ones are stored once.
#pragma once

#include <algorithm>
#include <map>

#include "tools/attach/remote_python.hpp"

namespace gputrace {

class Additions {
 public:
  explicit Additions(const Trace& trace) : start_(wire::align8(trace.definitions.size())) {}

  template <class Record>
  wire::Id define(const Record& record, std::string_view tail = {}) {
    const wire::Definition head = wire::definition_of<Record>(tail.size());
    std::string whole(reinterpret_cast<const char*>(&head), sizeof head);
    whole.append(reinterpret_cast<const char*>(&record), wire::kStructSize<Record>)
        .append(tail)
        .resize(wire::align8(head.size));
    const auto [known, is_new] = ids_.try_emplace(whole, (start_ + bytes.size()) / 8);
    if (is_new) bytes += whole;
    return known->second;
  }
  wire::Id text(std::string_view content) { return content.empty() ? 0 : define(wire::Text{}, content); }
  // Innermost first.
  wire::Id python_stack(const std::vector<Frame>& frames) {
    wire::Id caller = 0;
    for (auto frame = frames.rbegin(); frame != frames.rend(); ++frame)
      caller = define(wire::PythonFrame{{}, caller, text(frame->file), text(frame->function), frame->line});
    return caller;
  }

  std::string bytes;

 private:
  size_t start_;
  std::map<std::string, wire::Id> ids_;
};

// Records that the main thread was handling the exception at `seen_ns`.
inline void add_exception_in_flight(Trace& trace, Additions& additions, const SightedException& exception,
                                    int64_t seen_ns) {
  const wire::Clock& clock = trace.header.clock;
  const double ticks =
      std::clamp(static_cast<double>(seen_ns - clock.origin_ns) / std::max(0.001, clock.ns_per_tick), 0.0, 1e18);
  trace.failures.push_back({.head = {.kind = wire::FailureKind::kInFlight,
                                     .thread = trace.header.identity.pid,
                                     .ticks = clock.origin_ticks + static_cast<uint64_t>(ticks),
                                     .site = {0, additions.python_stack(exception.traceback)}},
                            .type = exception.type,
                            .message = exception.message});
}

}  // namespace gputrace
