// PyTorch's watchdog.
#include "analyzers/knowledge/printed_names.hpp"
#include "analyzers/sources/logs/heard_line.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr int64_t kMillisecond = kSecond / 1000;
constexpr size_t kMostGroups = 16, kMostWatchdogFrames = 64;

struct Tag {
  std::string_view group;
  int member = -1;

  bool is_of_default() const { return group.empty() || group == "0" || contains(group, "default_pg"); }
};

Tag tag_in(std::string_view text) {
  for (const std::string_view wording : group_wordings()) {
    if (const auto match = find_wording(wording, text))
      return {slice(match->text("group"), 0, 200), std::min(match->small_number("member"), limits::kRanks - 1)};
  }
  return {};
}

// Before PyTorch 2.2, a line gives only the rank within the group, which in the default group is the global rank.
Voice& voice_of(const HeardLine& line, const Tag& tag) {
  SpeakerOf<std::string_view> speaker = line.parts.speaker;
  const bool is_nameless = speaker.rank < 0 && speaker.local_rank < 0 && speaker.pid == 0 && line.file.rank < 0;
  if (is_nameless && tag.is_of_default()) speaker.rank = tag.member;
  return line.voice_of(speaker);
}

// The line about a timeout names no group, and those that follow it do.
WatchedGroup* group_of(const HeardLine& line, Voice& voice, const Tag& tag) {
  for (auto group = voice.groups.rbegin(); group != voice.groups.rend(); ++group) {
    if (group->member != tag.member || tag.group.empty() || (group->name != tag.group && !group->name.empty()))
      continue;
    group->name = tag.group;
    return &*group;
  }
  if (voice.groups.size() == kMostGroups) return nullptr;
  line.logs.keep(sizeof(WatchedGroup) + 2 * line.whole.size());
  return &voice.groups.emplace_back(WatchedGroup{std::string(tag.group), tag.member});
}

// The element count as NCCL has it. Zero for operations whose sizes may rightly differ between ranks.
uint64_t count_of(OperationKind kind, std::string_view name, const Match& match) {
  using enum OperationKind;
  const bool is_alike = kind == kAllReduce || kind == kBroadcast || kind == kAllGather || kind == kReduceScatter;
  if (!is_alike || contains(name, "COALESCED")) return 0;
  return std::max<int64_t>(match.number(kind == kReduceScatter ? "out" : "in").value_or(0), 0);
}

void read_timeout(const HeardLine& line, const Match& match, Voice& voice, const Tag& tag) {
  const auto sequence = static_cast<uint64_t>(std::max<int64_t>(match.number("sequence").value_or(0), 0));
  // Old PyTorch releases also report each collective that is queued behind the first.
  std::erase_if(voice.groups, [&](const WatchedGroup& group) {
    return group.name.empty() && tag.group.empty() && group.member == tag.member && group.sequence > sequence &&
           line.stream.open_stack != &group;
  });
  const auto is_known = [&](const WatchedGroup& group) {
    const bool is_same =
        group.member == tag.member && (tag.group.empty() || group.name.empty() || group.name == tag.group);
    return is_same && group.timed_out_at && group.timed_out_at->line > line.stream.failed_at_line &&
           group.sequence <= sequence && (group.sequence == sequence || !tag.group.empty() || group.name.empty());
  };
  const bool is_repeated = std::ranges::any_of(voice.groups, is_known);
  WatchedGroup* group = is_repeated && tag.group.empty() ? nullptr : group_of(line, voice, tag);
  if (group == nullptr || is_repeated) return;
  group->timed_out_at = line.said();
  group->sequence = sequence;
  group->ran_ns = std::clamp(match.small_number("ran"), 0, INT32_MAX) * kMillisecond;
  group->operation = operation_named(match.text("operation"));
  if (group->operation) group->operation->count = count_of(group->operation->kind, match.text("operation"), match);
}

}  // namespace

bool read_watchdog_line(const HeardLine& line, const Match& match) {
  if (match.kind < LogLine::kWorkTimedOut || match.kind > LogLine::kFailedStack ||
      match.kind == LogLine::kWatchdogError)
    return false;
  const Tag tag = tag_in(line.parts.text);
  // std::terminate prints the watchdog's message again, without the rank's prefix.
  if (contains(slice(line.parts.text, 0, match.start), "what():") && line.stream.voices.size() > 1) return true;
  Voice& voice = voice_of(line, tag);
  if (match.kind == LogLine::kFailedStack) {
    line.stream.open_stack =
        !voice.groups.empty() && voice.groups.back().frames.empty() ? &voice.groups.back() : nullptr;
  } else if (match.kind == LogLine::kGroupStatus) {
    WatchedGroup* group = tag.group.empty() ? nullptr : group_of(line, voice, tag);
    if (group == nullptr) return true;
    group->status_at = line.said();
    group->enqueued = match.number("enqueued").value_or(-1);
    group->completed = match.number("completed").value_or(-1);
  } else if (match.kind == LogLine::kWatchdogStuck) {
    voice.stuck_at = line.said();
  } else {
    if (!voice.timed_out_at || voice.timed_out_at->line < line.stream.failed_at_line) voice.timed_out_at = line.said();
    voice.waited_ns = std::max(voice.waited_ns, match.small_number("ran", 0) * kMillisecond);
    if (match.kind == LogLine::kWorkTimedOut) read_timeout(line, match, voice, tag);
  }
  return true;
}

bool read_watchdog_frame(const HeardLine& line) {
  WatchedGroup* group = line.stream.open_stack;
  if (group == nullptr) return false;
  const std::optional<Match> match =
      line.parts.text.starts_with('#') ? find_wording(kWatchdogFrame, line.parts.text) : std::nullopt;
  if (!match || match->number("index") != std::ssize(group->frames) || group->frames.size() == kMostWatchdogFrames) {
    line.stream.open_stack = nullptr;
    return match.has_value();
  }
  line.logs.keep(sizeof(Frame) + line.parts.text.size());
  Frame& frame = group->frames.emplace_back();
  frame.file = match->text("file");
  frame.function = match->text("function");
  frame.line = match->small_number("line");
  return true;
}

}  // namespace gputrace
