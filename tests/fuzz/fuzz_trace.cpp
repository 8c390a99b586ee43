// Input: the traces of a job's processes, one after the other. Each starts with the magic.
#include <algorithm>
#include <random>

#include "tests/fuzz/reports.hpp"
#include "tests/fuzz/require.hpp"
#include "tools/commands/commands.hpp"
#include "tools/commands/export.hpp"
#include "tracer/copy/copied_trace.hpp"
#include "tracer/copy/format.hpp"
#include "tracer/reader/pack.hpp"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t most);

namespace gputrace::fuzz {
namespace {

constexpr size_t kMostProcesses = 8;

std::vector<std::string_view> split(std::string_view input) {
  std::vector<std::string_view> traces;
  while (!input.empty() && traces.size() < kMostProcesses) {
    traces.push_back(slice(input, 0, input.find(std::string_view(wire::kMagic, sizeof wire::kMagic), 1)));
    input.remove_prefix(traces.back().size());
  }
  return traces;
}

Trace read(std::string_view bytes, Tail tail = {}) {
  Trace trace(
      "input",
      [&](uint64_t offset, std::span<char> into) { return slice(bytes, offset).copy(into.data(), into.size()); },
      bytes.size(), [](const wire::Header& header) { return static_cast<Liveness>(header.packed_liveness % 3); }, tail);
  trace.read_on_own_host = trace.header.packed_on_own_host != 0;
  return trace;
}

void check_copy(Trace trace) {
  const std::string bytes = trace.serialise();
  const Trace copy = read(bytes);
  require(copy.calls.size() == trace.calls.size() && copy.collectives.size() == trace.collectives.size() &&
              copy.definitions == trace.definitions,
          "a copy holds what the trace did");
  require(!trace.damaged || copy.damaged || copy.missing_bytes != 0, "a copy does not hide damage");
  trace.keep_latest(4, 2);
  pack_entry(trace);
}

// The trace as a copier would leave it on a network file system. Mutations could never get the checksums right.
std::string as_network_copy(std::string_view trace) {
  wire::CopyHeader copy{.magic = wire::kCopyMagic};
  wire::Header& header = copy.header;
  trace.copy(reinterpret_cast<char*>(&header), sizeof header);
  copy.copied_ns = header.packed_ns;
  copy.writer_gone = header.packed_on_own_host;
  std::string bytes = std::string(wire::kHeaderSize, '\0').append(trace);
  for (uint64_t* offset : {&header.file_size, &header.definitions.offset, &header.allocations.offset})
    *offset += wire::kHeaderSize;
  for (size_t index = 0; index < wire::kRingCount; ++index) {
    wire::Ring& ring = header.rings[index];
    ring.region.offset += wire::kHeaderSize;
    copy.rings[index] = {ring.overwritten_launches, ring.overwritten_records, ring.overwritten_launches};
    // Any later chunk stays unsealed, and so reads as torn.
    const std::string_view first = slice(bytes, ring.region.offset, ring.chunk_size);
    if (first.size() < sizeof(wire::Chunk)) continue;
    std::vector<char> aligned(first.begin(), first.end());
    auto& chunk = *reinterpret_cast<wire::Chunk*>(aligned.data());
    if (chunk.used <= first.size() - sizeof chunk) chunk.owned = wire::sealed_owner(chunk);
    memcpy(&bytes[ring.region.offset], &chunk, sizeof chunk);
  }
  copy.checksum = wire::checksum_of(copy);
  memcpy(bytes.data(), &copy, sizeof copy);
  return bytes;
}

void check_network_copy(std::string_view trace) {
  const std::string bytes = as_network_copy(trace);
  const auto make = [&](Tail tail) {
    std::optional<Trace> copy = read_copied_trace(
        "input",
        [&](uint64_t offset, std::span<char> into) { return slice(bytes, offset).copy(into.data(), into.size()); },
        bytes.size(), [](const wire::Header& header) { return static_cast<Liveness>(header.packed_liveness % 3); },
        false, tail);
    require(copy.has_value(), "a copy is recognised");
    return std::move(copy).value();
  };
  try {
    check_reports({.attempts = {0}, .sources = {{.header = make({}).header, .make = make}}});
  } catch (const InputError&) {
    return;
  }
}

// Where the records are, so that mutations go to fields rather than to the texts that fill most of a trace.
std::vector<std::span<uint8_t>> records_in(uint8_t* data, size_t size) {
  std::vector<std::span<uint8_t>> records;
  for (const std::string_view trace : split(text_of(data, size))) {
    const auto add = [&](uint64_t offset, uint64_t length) {
      const std::string_view part = slice(trace, offset, length);
      if (part.size() >= 8) records.emplace_back(data + (part.data() - text_of(data, size).data()), part.size());
    };
    wire::Header header{};
    trace.copy(reinterpret_cast<char*>(&header), sizeof header);
    add(0, sizeof header);
    add(offsetof(wire::Header, identity.pid),
        offsetof(wire::Header, definitions) - offsetof(wire::Header, identity.pid));
    add(header.allocations.offset, header.allocations.size);
    for (const wire::Ring& ring : header.rings) {
      std::string_view rest = slice(slice(trace, ring.region.offset, ring.region.size), sizeof(wire::Chunk));
      for (uint16_t length = 0; rest.copy(reinterpret_cast<char*>(&length), 2) == 2 && length >= 8;
           rest = slice(rest, length))
        add(rest.data() - trace.data(), length);
    }
    std::string_view rest = slice(slice(trace, header.definitions.offset, header.definitions.size), 8);
    for (wire::Definition head{}; rest.copy(reinterpret_cast<char*>(&head), 8) == 8 && head.size >= 8;
         rest = slice(rest, wire::align8(head.size))) {
      if (head.type != wire::Type::kNativeFrame || records.size() % 8 == 0)
        add(rest.data() - trace.data(), std::min(head.size, 128U));
    }
  }
  return records;
}

}  // namespace
}  // namespace gputrace::fuzz

// A trace is full of offsets, so nearly every insertion or deletion would end at the first check.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  const auto records = gputrace::fuzz::records_in(data, size);
  if (records.empty() || random() % 32 == 0) return LLVMFuzzerMutate(data, size, most);
  for (size_t count = size_t{1} << random() % 5; count-- > 0;) {
    const std::span<uint8_t> record = records[random() % records.size()], other = records[random() % records.size()];
    const size_t width = size_t{1} << random() % 4, offset = random() % (record.size() / width) * width;
    const uint64_t top = uint64_t{1} << (8 * width - 1);
    const uint64_t values[] = {0, 1, 2, random() % 40, UINT64_MAX, top, top - 1};
    switch (random() % 4) {
      case 0:
        LLVMFuzzerMutate(record.data(), record.size(), record.size());
        break;
      case 1:  // Ids, handles and times that are valid elsewhere.
        if (offset + width <= other.size()) memmove(&record[offset], &other[offset], width);
        break;
      default:
        memcpy(&record[offset], &values[random() % std::size(values)], width);
    }
  }
  return size;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace gputrace;
  static const bool quiet = freopen("/dev/null", "w", stdout) != nullptr;
  fuzz::require(quiet, "the dump can be discarded");
  Selection selection{.attempts = {0}};
  std::string_view last;
  for (const std::string_view bytes : fuzz::split(fuzz::text_of(data, size))) {
    try {
      selection.sources.push_back(
          {.header = fuzz::read(bytes).header, .make = [bytes](Tail tail) { return fuzz::read(bytes, tail); }});
      last = bytes;
    } catch (const InputError&) {
      continue;
    }
  }
  if (selection.sources.empty()) return 0;
  selection.run = field_text(selection.sources.front().header.identity.run_id);
  selection.started_ns = selection.sources.front().header.identity.run_started_ns;
  fuzz::check_reports(std::move(selection));
  Trace trace = fuzz::read(last);
  // Each input gets at most one of these, since they are slow.
  const uint64_t choice = trace.header.identity.nonce >> 1 & 7;
  const auto as_pack = [&] {
    trace.read_ns |= 1;
    return Choice{{fuzz::as_file(pack_start(1) + pack_entry(trace))}};
  };
  if (choice < 2) {
    dump_command({.choice = as_pack(), .format = choice == 0 ? "text" : "jsonl"});
  } else if (choice == 2) {
    fuzz::check_copy(std::move(trace));
  } else if (choice == 3) {
    fuzz::check_reports({.attempts = {0}, .sources = {{fuzz::as_file(last), trace.header}}});
  } else if (choice == 4 && !fuzz::is_too_large(trace)) {
    export_command({.choice = as_pack(), .output = "-"});
  } else if (choice > 4) {
    fuzz::check_network_copy(last);
  }
  return 0;
}
