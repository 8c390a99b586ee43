// NCCL's WARN and INFO lines.
#include <fmt/core.h>

#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/knowledge/printed_names.hpp"
#include "analyzers/sources/logs/heard_line.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostCommunicators = 64, kMostOperations = 128, kMostWarnings = 4, kMostSettings = 64;

LoggedCommunicator* communicator_of(const HeardLine& line, Voice& voice, const Match& match) {
  const std::string_view address = slice(match.text("comm"), 0, 16);
  if (const auto known = voice.communicators.find(address); known != voice.communicators.end()) return &known->second;
  if (voice.communicators.size() == kMostCommunicators) return nullptr;
  line.logs.keep(sizeof(LoggedCommunicator) + 1024);
  return &voice.communicators[std::string(address)];
}

void read_communicator(const HeardLine& line, Voice& voice, const Match& match) {
  const std::string_view rest = match.text("rest");
  LoggedCommunicator* communicator = contains(rest, "- Init") ? communicator_of(line, voice, match) : nullptr;
  if (communicator == nullptr) return;
  // NCCL may reuse the address of a destroyed communicator, so start afresh.
  *communicator = {.rank = match.small_number("rank"),
                   .size = std::clamp(match.small_number("size"), 0, limits::kRanks),
                   .is_from_start = true};
  if (const auto id = find_wording("commId {id} ", rest)) communicator->identity = hash_text(id->text("id"));
  // The address is a number: domain, bus, device and function.
  if (const auto bus = parse_integer<uint64_t>(match.text("bus"), 16))
    voice.pci_bus_id = fmt::format("{:04x}:{:02x}:{:02x}.0", *bus >> 20 & 0xffff, *bus >> 12 & 0xff, *bus >> 4 & 0xff);
}

// Lines are counted, since many releases leave `opCount` at zero within a host.
void read_collective(const HeardLine& line, Voice& voice, const Match& match) {
  const std::string_view before = slice(line.parts.text, 0, match.start);
  std::optional<Operation> operation = operation_named(slice(before, before.rfind(' ') + 1));
  LoggedCommunicator* communicator = operation ? communicator_of(line, voice, match) : nullptr;
  if (communicator == nullptr || is_transfer(operation->kind)) return;
  if (communicator->count == 0) communicator->starts_at_zero = match.text("number") == "0";
  communicator->size = std::clamp(match.small_number("size"), 0, limits::kRanks);
  const bool has_root = !needs_everyone(operation->kind);
  operation->sequence = ++communicator->count;
  operation->count = std::max<int64_t>(match.number("count").value_or(0), 0);
  operation->type = static_cast<uint8_t>(match.small_number("type"));
  // From this value on, operators are user-defined, and each process numbers them in its own way.
  constexpr int kFirstOwnReduction = 5;
  operation->reduction = static_cast<uint8_t>(std::min(match.small_number("reduction"), kFirstOwnReduction));
  operation->root = has_root ? match.small_number("root") : -1;
  const auto [kind, root, bytes, form] = operation->signature();
  const uint32_t digest = communicator->latest.empty() ? 0 : communicator->latest.back().digest;
  operation->digest = static_cast<uint32_t>(mix(mix(mix(mix(digest, static_cast<uint64_t>(kind)), root), bytes), form));
  keep_latest(line.logs, communicator->latest, *operation, kMostOperations, 0);
  communicator->last.file = &line.file;
  communicator->last.line = line.number;
  communicator->last.text = slice(line.parts.text, 1, 300);
}

// Keeps the first warnings of a cascade, which say most. Warnings that were followed by progress are dropped.
void read_warning(const HeardLine& line, Voice& voice, const Match& match) {
  std::erase_if(voice.warnings, [](const Said& old) { return old.output_after().progress != 0; });
  if (voice.warnings.size() == kMostWarnings || !is_known_nccl_complaint(match.text("message"))) return;
  Said said = line.said();
  said.text = slice(match.text("message"), 0, 1024);
  voice.warnings.push_back(std::move(said));
}

}  // namespace

bool read_nccl_line(const HeardLine& line, const Match& match) {
  if (match.kind < LogLine::kNcclWarning || match.kind > LogLine::kNcclVersion) return false;
  if (match.kind == LogLine::kNcclVersion) {
    const auto part = [&](std::string_view name) { return std::clamp(match.small_number(name), 0, 99); };
    line.logs.nccl_version = part("major") * 10'000 + part("minor") * 100 + part("patch");
    return true;
  }
  Voice& voice = line.voice();
  // NCCL prints its settings before a thread has chosen its GPU, so the device in those lines is just 0.
  if (line.parts.device >= 0 && match.kind != LogLine::kNcclSetting) voice.device = line.parts.device;
  if (match.kind == LogLine::kNcclWarning) read_warning(line, voice, match);
  if (match.kind == LogLine::kNcclCommunicator) read_communicator(line, voice, match);
  if (match.kind == LogLine::kNcclCollective) read_collective(line, voice, match);
  if (match.kind == LogLine::kNcclSetting && voice.variables.size() < kMostSettings) {
    std::string_view value = slice(match.text("value"), 0, 200);
    if (value.ends_with('.')) value.remove_suffix(1);
    const auto name = fmt::format("NCCL_{}", slice(match.text("name"), 0, 64));
    if (voice.variables.insert_or_assign(name, value).second) line.logs.keep(128 + value.size());
  }
  return true;
}

}  // namespace gputrace
