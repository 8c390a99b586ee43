#include "analyzers/sources/logs/prefixes.hpp"

#include <optional>

#include "analyzers/sources/logs/stamps.hpp"
#include "analyzers/sources/logs/wordings.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kRankTag = "[rank";
constexpr size_t kLongestPrefix = 160;

bool is_digit(char letter) { return letter >= '0' && letter <= '9'; }

int as_rank(std::string_view digits) {
  const int rank = parse_integer(digits).value_or(-1);
  return rank >= 0 && rank < limits::kRanks ? rank : -1;
}

std::string_view last_digits(std::string_view text) {
  size_t start = text.size();
  while (start > 0 && is_digit(text[start - 1])) --start;
  return text.substr(start);
}

// The rank in "[rank3]:" at the start of the text, or -1.
int tagged_rank(std::string_view text) {
  const std::string_view number = slice(text, kRankTag.size(), 12);
  const size_t end = number.find("]:");
  return end != std::string_view::npos ? as_rank(number.substr(0, end)) : -1;
}

size_t find_rank_tag(std::string_view line, size_t from) {
  size_t at = line.find(kRankTag, from);
  while (at != std::string_view::npos && tagged_rank(line.substr(at)) < 0) at = line.find(kRankTag, at + 1);
  return at;
}

// Each `take_` function removes one kind of prefix from the start of the text, and says whether it was there.
class Stripper {
 public:
  explicit Stripper(std::string_view line) { line_.text = line; }

  Prefixed strip() {
    constexpr int kMostPrefixes = 8;
    for (int i = 0; i < kMostPrefixes; ++i) {
      if (!take_stamp() && !take_task() && !take_brackets() && !take_actor() && !take_nccl() && !take_label()) break;
    }
    // A progress bar, or an unknown prefix, may come before the "[rank3]:" tag.
    if (const size_t tag = find_rank_tag(line_.text, 0); tag != std::string_view::npos) {
      line_.speaker.rank = tagged_rank(line_.text.substr(tag));
      const size_t end = line_.text.find(':', tag) + 1;
      line_.is_from_hook = slice(line_.text, end).starts_with(' ');
      skip(end);
      take_nccl();
    }
    return line_;
  }

 private:
  std::string_view head() const { return slice(line_.text, 0, kLongestPrefix); }

  bool skip(size_t length) {
    line_.text = slice(line_.text, length);
    if (line_.text.starts_with(' ')) line_.text.remove_prefix(1);
    return true;
  }

  bool take_stamp() {
    const std::optional<Stamp> stamp = stamp_at_start(line_.text, 0);
    if (!stamp) return false;
    skip(stamp->length + (slice(line_.text, stamp->length).starts_with(':') ? 1 : 0));
    // Container runtimes name the stream.
    if (line_.text.starts_with("stderr F") || line_.text.starts_with("stdout F")) skip(8);
    return true;
  }

  // srun's "  3: ".
  bool take_task() {
    size_t start = 0;
    while (start < 5 && slice(line_.text, start).starts_with(' ')) ++start;
    size_t end = start;
    while (end < line_.text.size() && is_digit(line_.text[end])) ++end;
    const std::string_view rest = line_.text.substr(end);
    if (end == start || (rest != ":" && !rest.starts_with(": "))) return false;
    if (line_.origin.task < 0) line_.origin.task = as_rank(line_.text.substr(start, end - start));
    return skip(end + 1);
  }

  bool take_brackets() {
    const size_t end = line_.text.starts_with('[') ? head().find(']') : std::string_view::npos;
    if (end == std::string_view::npos || (line_.text.starts_with(kRankTag) && tagged_rank(line_.text) >= 0))
      return false;
    const std::string_view inside = line_.text.substr(1, end - 1), after = line_.text.substr(end + 1);
    if (stamp_at_start(inside, 0) || inside.find_first_not_of("0123456789:. ") == std::string_view::npos) {
      // MPICH's "[3] ".
      if (after.starts_with(' ') && as_rank(inside) >= 0) line_.origin.label = inside;
      return !after.starts_with(':') && skip(end + 1);
    }
    if (after.starts_with("<std")) {
      line_.origin.task = as_rank(last_digits(inside));
      return skip(end + 1 + std::string_view("<stderr>:").size());
    }
    if (contains(inside, " ")) return false;
    // torchrun's "[default3]:".
    if (after.starts_with(':') && !last_digits(inside).empty()) {
      line_.speaker.local_rank = as_rank(last_digits(inside));
      line_.text = after.substr(1);
      return true;
    }
    if (!contains(inside, "/")) return false;
    line_.origin.label = inside;
    return skip(end + 1);
  }

  // Ray's "(Worker pid=123, ip=10.0.0.2) ", and vLLM's.
  bool take_actor() {
    const size_t end = line_.text.starts_with('(') ? head().find(')') : std::string_view::npos;
    const std::string_view inside = slice(line_.text, 0, end != std::string_view::npos ? end : 0);
    const std::optional<Match> actor = find_wording("pid={#pid}", inside);
    if (!actor) return false;
    line_.speaker.pid = actor->small_number("pid");
    if (const auto rank = find_wording("rank={#rank}", inside)) line_.speaker.rank = as_rank(rank->text("rank"));
    if (const auto address = find_wording("ip={host}", inside)) line_.speaker.host = address->text("host");
    return skip(end + 1);
  }

  // NCCL's "node1:123:456 [0] ", perhaps after grep's "file:".
  bool take_nccl() {
    std::string_view word = slice(head(), 0, head().find(' '));
    const std::string_view after = line_.text.substr(word.size());
    if (!after.starts_with(" [") || !contains(word, ":")) return false;
    const auto take_last = [&] {
      const std::string_view part = slice(word, word.rfind(':') + 1);
      word = slice(word, 0, word.size() - std::min(word.size(), part.size() + 1));
      return part;
    };
    const std::optional<int> thread = parse_integer(take_last()), pid = parse_integer(take_last());
    const std::string_view host = take_last();
    const size_t end = after.find(']');
    if (!thread || !pid || host.empty() || end == std::string_view::npos) return false;
    line_.speaker.pid = *pid;
    line_.speaker.host = host;
    line_.device = parse_integer(slice(after, 2, end - 2)).value_or(-1);
    line_.text = after.substr(end + 1);
    return true;
  }

  // pdsh's "node1: ", Compose's "worker-1  | " or grep's "job.log:". An exception's type is none of them.
  bool take_label() {
    const std::string_view word = slice(head(), 0, head().find_first_of(" :"));
    const std::string_view after = line_.text.substr(word.size());
    const size_t bar = after.find_first_not_of(' ');
    const bool is_composes = bar != 0 && slice(after, bar).starts_with('|');
    const std::string_view last_part = slice(word, word.rfind('.') + 1);
    const bool is_file = last_part == "log" || last_part == "out" || last_part == "err" || last_part == "txt";
    const bool is_host = std::ranges::any_of(word, is_digit) && !last_part.empty() &&
                         (last_part.front() < 'A' || last_part.front() > 'Z') &&
                         (after == ":" || after.starts_with(": "));
    if (word.empty() || word.front() == '[' || !(is_composes || is_host || (is_file && after.starts_with(':'))))
      return false;
    line_.origin.label = word;
    if (!is_file) return skip(word.size() + (is_composes ? bar : 0) + 1);
    line_.text = after.substr(1);
    return true;
  }

  Prefixed line_;
};

}  // namespace

Prefixed split_prefixes(std::string_view line) { return Stripper(line).strip(); }

size_t end_of_first_rank(std::string_view line) {
  const size_t first = find_rank_tag(line, 0);
  return std::min(first != std::string_view::npos ? find_rank_tag(line, first + 1) : first, line.size());
}

}  // namespace gputrace
