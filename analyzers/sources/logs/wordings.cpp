#include "analyzers/sources/logs/wordings.hpp"

#include <climits>
#include <vector>

#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

std::string_view fixed_start(std::string_view wording) { return slice(wording, 0, wording.find('{')); }

bool match_at(std::string_view wording, std::string_view line, Match& match) {
  line = slice(line, match.start, limits::kLogMessage);
  match.part_count = 0;
  while (!wording.empty()) {
    const std::string_view fixed = take_until(wording, '{');
    if (!line.starts_with(fixed)) return false;
    line.remove_prefix(fixed.size());
    if (wording.empty()) break;
    std::string_view name = take_until(wording, '}');
    size_t length = 0;
    if (name.starts_with('#')) {
      name.remove_prefix(1);
      length = line.starts_with('-') ? 1 : 0;
      const size_t sign = length;
      while (length < line.size() && line[length] >= '0' && line[length] <= '9') ++length;
      if (length == sign) return false;
    } else {
      length = wording.empty() ? line.size() : line.find(fixed_start(wording));
      if (length == std::string_view::npos) return false;
    }
    if (!name.empty()) match.parts.at(match.part_count++) = {name, line.substr(0, length)};
    line.remove_prefix(length);
  }
  return true;
}

// Almost no line of a log matches a wording, so each position in a line costs just one look-up of its next few letters.
class Index {
 public:
  Index() {
    for (const LogWording& wording : log_wordings()) {
      uint8_t& list = lists_at_[slot_of(wording.text.data())];
      if (list == 0) list = static_cast<uint8_t>(lists_.size()), lists_.emplace_back();
      lists_[list].push_back(&wording);
    }
  }

  const std::vector<const LogWording*>* at(const char* letters) const {
    const uint8_t list = lists_at_[slot_of(letters)];
    return list != 0 ? &lists_[list] : nullptr;
  }

 private:
  static constexpr int kBits = 14;

  static uint32_t slot_of(const char* letters) {
    static_assert(kWordingStart == 6);
    uint32_t first = 0, last = 0;
    memcpy(&first, letters, 4);
    memcpy(&last, letters + 2, 4);
    return (first + last * 33) * 0x9e3779b1U >> (32 - kBits);
  }

  std::array<uint8_t, 1 << kBits> lists_at_{};
  std::vector<std::vector<const LogWording*>> lists_{1};
};

}  // namespace

std::string_view Match::text(std::string_view name) const {
  for (size_t i = 0; i < part_count; ++i) {
    if (parts[i].first == name) return parts[i].second;
  }
  return "";
}

std::optional<int64_t> Match::number(std::string_view name) const {
  // Sums and products of a few of these must not overflow.
  constexpr int64_t kLargest = int64_t{1} << 40;
  const std::optional<int64_t> value = parse_integer<int64_t>(text(name));
  return value ? std::optional(std::clamp(*value, -kLargest, kLargest)) : std::nullopt;
}

int Match::small_number(std::string_view name, int otherwise) const {
  return static_cast<int>(std::clamp<int64_t>(number(name).value_or(otherwise), -INT_MAX / 2, INT_MAX / 2));
}

std::optional<Match> next_match(std::string_view line, size_t from) {
  constexpr size_t kLongStart = 40;
  static const Index index;
  for (size_t at = from; at + kWordingStart <= line.size(); ++at) {
    const std::vector<const LogWording*>* candidates = index.at(&line[at]);
    if (candidates == nullptr) continue;
    std::optional<Match> begun;
    for (const LogWording* wording : *candidates) {
      const std::string_view start = fixed_start(wording->text);
      if (!line.substr(at).starts_with(start)) continue;
      Match match{wording->line, at};
      if (match_at(wording->text, line, match)) return match;
      if (start.size() >= kLongStart) begun = {wording->line, at, false};
    }
    if (begun) return begun;
  }
  return std::nullopt;
}

std::optional<Match> find_wording(std::string_view wording, std::string_view line) {
  Match match{.start = line.find(fixed_start(wording))};
  return match.start != std::string_view::npos && match_at(wording, line, match) ? std::optional(match) : std::nullopt;
}

}  // namespace gputrace
