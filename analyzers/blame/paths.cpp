#include "analyzers/blame/paths.hpp"

#include <algorithm>

#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/knowledge/purposes.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

// Hosts may hold the same code in different folders.
bool is_same_function(const Frame& one, const Frame& other) {
  return one.function == other.function && base_name(one.file) == base_name(other.file);
}

bool is_same_line(const Frame& one, const Frame& other) {
  return one.line == other.line && is_same_function(one, other);
}

// Python gives these expressions frames of their own.
bool is_expression(const Frame& frame) {
  constexpr std::string_view kNames[] = {"<lambda>", "<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"};
  return std::ranges::any_of(kNames, [&](std::string_view name) { return frame.function.ends_with(name); });
}

// Hashes of a call's stack and of its module's name, which can be compared across ranks.
struct Likeness {
  uint64_t path;
  uint64_t module;  // Zero if it has no name.

  bool operator==(const Likeness&) const = default;
  bool is_for_other_module(const Likeness& other) const {
    return path == other.path && module != other.module && module != 0 && other.module != 0;
  }
};

// The member's collectives up to the sequence number `last`, latest first.
std::vector<Likeness> latest_calls(Locator& locator, const Member& member, uint64_t last, size_t most) {
  const Process& process = *member.process;
  std::map<std::pair<uint32_t, uint32_t>, uint64_t> by_site;
  std::vector<Likeness> calls;
  while (const Operation* operation = calls.size() < most ? member.collective(last - calls.size()) : nullptr) {
    const auto [known, is_new] = by_site.try_emplace({operation->site.python, operation->site.native}, 0);
    for (const Frame& frame : is_new ? Path(locator, process, operation->site).frames : std::vector<Frame>())
      known->second = hash_text(frame.function, mix(known->second, frame.line));
    const auto module = process.module_names.find(operation->module);
    calls.push_back({known->second, module != process.module_names.end() ? hash_text(module->second) : 0});
  }
  return calls;
}

// Whether `late` made some extra calls at index `at`, and since then has only repeated the calls of `early` with that
// lag.
bool lags_from(const std::vector<Likeness>& late, const std::vector<Likeness>& early, size_t at) {
  constexpr size_t kLongestLag = 64;
  for (size_t lag = 1; lag <= std::min(at, kLongestLag); ++lag) {
    if (std::equal(late.begin(), late.begin() + static_cast<ptrdiff_t>(at - lag + 1),
                   early.begin() + static_cast<ptrdiff_t>(lag)))
      return true;
  }
  return false;
}

}  // namespace

Path::Path(Locator& locator, const Process& process, Site site)
    : frames(locator.stack(process, site, false)), locator_(&locator), process_(&process) {
  std::ranges::reverse(frames);
}

size_t Path::shared_with(const Path& other) const {
  return std::ranges::mismatch(frames, other.frames, is_same_line).in1 - frames.begin();
}

bool Path::operator==(const Path& other) const { return std::ranges::equal(frames, other.frames, is_same_line); }

std::vector<Path::Block> Path::blocks() const {
  std::vector<Block> blocks;
  for (size_t depth = frames.size(); depth-- > 0;) {
    if (is_framework(frames[depth].file)) continue;
    for (const SourceBlock& lines : locator_->blocks_around(*process_, frames[depth])) {
      // A lambda does not run the loop or the `try` that it is written in. A branch still decides who has it.
      if (!is_expression(frames[depth]) || lines.kind == SourceBlock::Kind::kBranchOnRank)
        blocks.push_back({depth, lines});
    }
  }
  return blocks;
}

bool Path::is_within(const Path& other, const Block& block) const {
  return block.depth < frames.size() && shared_with(other) >= block.depth &&
         is_same_function(frames[block.depth], other.frames[block.depth]) &&
         block.lines.holds(frames[block.depth].line);
}

std::optional<Frame> Path::rank_condition_against(const Path& other) const {
  for (const Block& block : blocks()) {
    if (block.lines.kind != SourceBlock::Kind::kBranchOnRank || other.is_within(*this, block)) continue;
    Frame condition = frames[block.depth];
    condition.line = block.lines.first_line;
    condition.source.clear();
    return condition;
  }
  for (size_t depth = shared_with(other); depth + 1 < frames.size(); ++depth) {
    if (is_landmark(frames[depth], Landmark::kOnlyOnRankZero)) return frames[depth + 1];
  }
  return std::nullopt;
}

std::optional<Frame> Path::innermost_own_frame(const Path& other) const {
  const auto is_own = [&](const Frame& frame) {
    return !is_framework(frame.file) &&
           std::ranges::none_of(other.frames, [&](const Frame& theirs) { return is_same_line(frame, theirs); });
  };
  const auto found = std::find_if(frames.rbegin(), frames.rend(), is_own);
  return found != frames.rend() ? std::optional(*found) : std::nullopt;
}

uint64_t first_shifted_pair(Locator& locator, const Member& one, const Member& other, uint64_t sequence) {
  constexpr size_t kMostCompared = 1 << 16;
  const std::vector<Likeness> ones = latest_calls(locator, one, sequence, kMostCompared);
  const std::vector<Likeness> others = latest_calls(locator, other, sequence, ones.size());
  // If the evidence begins with the ranks already out of step, its first pair of calls is not where they diverged.
  const bool shows_start = others.size() == sequence;
  constexpr size_t kLongestLead = 64;
  for (size_t at = others.size(); at-- > 1;) {
    if (ones[at] == others[at]) continue;
    if (!ones[at].is_for_other_module(others[at]) && !lags_from(ones, others, at) && !lags_from(others, ones, at))
      continue;
    return shows_start || at + kLongestLead < others.size() ? sequence - at : sequence;
  }
  return sequence;
}

uint64_t calls_by(Locator& locator, const Process& process, const Path& path) {
  uint64_t calls = 0;
  for (const CollectiveSite& total : process.collective_sites) {
    if (Path(locator, process, total.site) == path) calls += total.calls;
  }
  return calls;
}

}  // namespace gputrace
