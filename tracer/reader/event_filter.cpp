#include "tracer/reader/event_filter.hpp"

#include <bit>

#include "tracer/format/agreement.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

// Trace::serialise() gives each ring one chunk.
template <class Visit>
void for_each_event(std::string& trace, uint64_t size, Visit visit) {
  wire::Header header{};
  trace.copy(reinterpret_cast<char*>(&header), sizeof header);
  for (const wire::RingIndex index : {wire::kCallRing, wire::kCollectiveRing}) {
    const wire::Region& region = header.rings[index].region;
    if (region.offset % 8 != 0) continue;
    std::string_view rest = slice(slice(slice(trace, 0, size), region.offset, region.size), sizeof(wire::Chunk));
    for (const Event* event = nullptr; (event = event_in(rest)) != nullptr; rest.remove_prefix(event->size))
      visit(const_cast<Event&>(*event));
  }
}

// Exclusive-ors each collective's sequence number and digest with those that follow from its predecessor's.
class Predictor {
 public:
  void apply(Event& event, bool restores) {
    if (event.kind != wire::Kind::kCollective) return;
    auto& call = const_cast<wire::Collective&>(event.payload<wire::Collective>());
    const bool is_transfer = wire::is_transfer(call.operation);
    auto& [sequence, digest] =
        latest_[{call.communicator, is_transfer ? call.root * int64_t{256} + static_cast<int>(call.operation) : -1}];
    const std::pair stored(call.sequence, call.digest);
    call.sequence ^= sequence + 1;
    if (!is_transfer)
      call.digest ^= mix(digest, wire::signature(call.operation, call.count, call.type, call.reduction, call.root));
    std::tie(sequence, digest) = restores ? std::pair(call.sequence, call.digest) : stored;
  }

 private:
  std::map<std::pair<wire::Id, int64_t>, std::pair<uint64_t, uint64_t>> latest_;
};

// Its count of trailing zeros, and then the rest in groups of seven bits. A rounded time takes about half a byte.
void write_number(std::string& bytes, uint64_t number) {
  const int zeros = std::countr_zero(number);
  number = zeros == 64 ? 0 : number >> zeros >> 1;
  bytes += static_cast<char>(zeros | (number != 0 ? 128 : 0));
  for (; number != 0; number >>= 7) bytes += static_cast<char>((number & 127) | (number > 127 ? 128 : 0));
}

uint64_t read_number(std::string_view& bytes) {
  const auto next = [&] {
    return bytes.empty() ? uint8_t{64} : static_cast<uint8_t>(std::exchange(bytes, bytes.substr(1)).front());
  };
  uint8_t byte = next();
  const int zeros = byte & 127;
  uint64_t rest = 0;
  for (int shift = 0; (byte & 128) != 0 && shift < 64; shift += 7) rest |= uint64_t{(byte = next()) & 127U} << shift;
  return zeros >= 64 ? 0 : (rest << 1 | 1) << zeros;
}

}  // namespace

// The trace is followed by the begins, the durations, and the sizes of the trace and of the begins.
void filter_events(std::string& trace) {
  std::string begins, durations;
  uint64_t before = 0;
  Predictor predictor;
  for_each_event(trace, trace.size(), [&](Event& event) {
    write_number(begins, event.begin - std::exchange(before, event.begin));
    // An end of zero stays in the event, where it repeats.
    if (event.end != 0) write_number(durations, std::exchange(event.end, 1) - event.begin);
    event.begin = 0;
    predictor.apply(event, false);
  });
  const uint64_t sizes[] = {trace.size(), begins.size()};
  trace.append(begins).append(durations).append(reinterpret_cast<const char*>(sizes), sizeof sizes);
}

bool restore_events(std::string& trace) {
  uint64_t sizes[2];
  if (trace.size() < sizeof sizes) return false;
  trace.copy(reinterpret_cast<char*>(sizes), sizeof sizes, trace.size() - sizeof sizes);
  if (sizes[0] > trace.size()) return false;
  std::string_view begins = slice(trace, sizes[0], sizes[1]), durations = slice(slice(trace, sizes[0]), sizes[1]);
  uint64_t before = 0;
  Predictor predictor;
  for_each_event(trace, sizes[0], [&](Event& event) {
    event.begin = before += read_number(begins);
    if (event.end != 0) event.end = event.begin + read_number(durations);
    predictor.apply(event, true);
  });
  trace.resize(sizes[0]);
  return true;
}

}  // namespace gputrace
