#include "tracer/reader/trace.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <chrono>
#include <cmath>

#include "tracer/format/results.hpp"

namespace gputrace {
namespace {

using wire::Kind;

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

}  // namespace

const Event* event_in(std::string_view bytes) {
  // A damaged size can put what follows it anywhere.
  if (bytes.size() < sizeof(Event) || reinterpret_cast<uintptr_t>(bytes.data()) % alignof(Event) != 0) return nullptr;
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
             const std::function<Liveness(const wire::Header&)>& liveness_of, Tail tail)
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
  read_events(read, length, wire::kCallRing, tail, calls);
  std::erase_if(calls, [&](const Event* event) {
    if (event->is_span()) spans.push_back({*event, event->payload<wire::Span>()});
    return event->is_span();
  });
  read_events(read, length, wire::kCollectiveRing, tail, collectives);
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

int64_t Trace::time_ns(uint64_t ticks) const {
  constexpr double kLimit = 2e18;
  const double elapsed =
      static_cast<double>(static_cast<int64_t>(ticks - header.clock.origin_ticks)) * header.clock.ns_per_tick;
  return header.clock.origin_ns + (std::abs(elapsed) < kLimit ? static_cast<int64_t>(elapsed) : 0);
}

}  // namespace gputrace
