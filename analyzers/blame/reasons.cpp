#include "analyzers/blame/reasons.hpp"

#include <algorithm>

#include "analyzers/knowledge/purposes.hpp"

namespace gputrace {
namespace {

using Party = Gathering::Party;
using BlockKind = SourceBlock::Kind;

// False for timeouts, lost peers and interruptions, which come from outside the rank, and for exceptions that end a
// loop.
bool is_own_failure(const Exception& exception) {
  const bool is_peers_doing = exception.means(Meaning::kBetweenRanks) &&
                              (exception.means(Meaning::kTimedOut) || exception.means(Meaning::kConnectionLost));
  return !is_peers_doing && !exception.means(Meaning::kInterrupted) && !exception.means(Meaning::kEndsIteration);
}

const Exception* latest_in_flight(const Process& process, int64_t before_ns) {
  const auto found = std::find_if(process.exceptions.rbegin(), process.exceptions.rend(), [&](const Exception& one) {
    return one.how == Raised::kInFlight && one.time_ns <= before_ns;
  });
  return found != process.exceptions.rend() && is_own_failure(*found) ? &*found : nullptr;
}

bool has_stepped_between(const Process& process, int64_t after_ns, int64_t before_ns) {
  return std::ranges::any_of(process.steps.latest_ns,
                             [&](int64_t step_ns) { return step_ns > after_ns && step_ns < before_ns; });
}

// The lines that a caught exception skips: the rest of the `try`, or of the loop around it.
std::optional<SourceBlock> lines_left_out(const std::vector<SourceBlock>& blocks, int raised_at) {
  const auto attempt = std::ranges::find_if(blocks, [](const SourceBlock& block) {
    return block.kind == BlockKind::kTry || block.kind == BlockKind::kSkippingTry;
  });
  if (attempt == blocks.end()) return std::nullopt;
  if (attempt->kind == BlockKind::kTry) return SourceBlock{attempt->kind, raised_at, attempt->last_line};
  const auto loop = std::ranges::find(attempt, blocks.end(), BlockKind::kLoop, &SourceBlock::kind);
  return SourceBlock{attempt->kind, raised_at, loop != blocks.end() ? loop->last_line : INT32_MAX};
}

bool leaves_out_collectives(Locator& locator, const Process& process, const Frame& handler) {
  const std::optional<SourceBlock> left_out = lines_left_out(locator.blocks_around(process, handler), handler.line);
  return left_out && std::ranges::any_of(process.collective_sites, [&](const CollectiveSite& total) {
           return std::ranges::any_of(process.stacks.python(total.site.python), [&](const Frame& frame) {
             return frame.function == handler.function && frame.file == handler.file && left_out->holds(frame.line);
           });
         });
}

Frame handler_of(const Process& process, const CaughtExceptions& caught) {
  const std::vector<Frame> frames = process.stacks.python(caught.site.python);
  return frames.empty() ? Frame{} : frames.back();
}

uint64_t times_caught_at(const Process& process, const Frame& handler, std::string_view type) {
  uint64_t count = 0;
  for (const CaughtExceptions& caught : process.caught) {
    const Frame frame = handler_of(process, caught);
    if (caught.type == type && frame.function == handler.function && frame.line == handler.line) count += caught.count;
  }
  return count;
}

}  // namespace

bool is_tidying_up(const Path& path) {
  return std::ranges::count(path.frames, "__exit__", &Frame::function) != 0 ||
         std::ranges::any_of(path.blocks(),
                             [](const Path::Block& block) { return block.lines.kind == BlockKind::kCleanUp; });
}

const Exception* exception_in_flight(const Process& process, const Operation& operation) {
  const Exception* exception = operation.in_handler ? latest_in_flight(process, operation.called_ns) : nullptr;
  return exception != nullptr && !has_stepped_between(process, exception->time_ns, operation.called_ns) ? exception
                                                                                                        : nullptr;
}

const Exception* held_up_exception(Locator& locator, const Process& process) {
  const Exception* exception = latest_in_flight(process, kAtTheEnd);
  if (exception == nullptr || process.succeeded() || has_stepped_between(process, exception->time_ns, kAtTheEnd))
    return nullptr;
  const Sighting::Thread* seen = process.sighting ? process.sighting->main_thread() : nullptr;
  // A snapshot records the exception that is being handled. If the latest one is older, its handler has finished.
  if (seen != nullptr && exception->time_ns < process.sighting->taken_ns - kSecond) return nullptr;
  const Call* last = process.last_call();
  const Site site = seen != nullptr ? seen->site : last != nullptr ? last->site : Site{};
  return is_tidying_up(Path(locator, process, site)) ? exception : nullptr;
}

const CaughtExceptions* skipping_exceptions(Locator& locator, const Process& process, const Process& other) {
  const CaughtExceptions* latest = nullptr;
  for (const CaughtExceptions& caught : process.caught) {
    const Frame handler = handler_of(process, caught);
    // StopIteration is ignored, because a loop that calls next() ends with it on every rank sooner or later.
    if (handler.id == 0 || caught.type == "StopIteration" || (latest != nullptr && caught.last_ns < latest->last_ns))
      continue;
    if (times_caught_at(process, handler, caught.type) > times_caught_at(other, handler, caught.type) &&
        leaves_out_collectives(locator, process, handler))
      latest = &caught;
  }
  return other.provenance.counts_caught ? latest : nullptr;
}

std::optional<Frame> rank_condition(Locator& locator, const Party& party, const Party& other) {
  const Path path(locator, *party.process, party.operation->site);
  if (calls_by(locator, *other.process, path) != 0 && other.process != party.process) return std::nullopt;
  return path.rank_condition_against(Path(locator, *other.process, other.operation->site));
}

std::optional<LongerLoop> longer_loop(Locator& locator, const Party& party, const Party& other) {
  const Process& process = *party.process;
  const Operation* together = party.member->collective(party.operation->sequence - 1);
  if (together == nullptr) return std::nullopt;
  const Path own(locator, process, party.operation->site), before(locator, process, together->site);
  const Path others(locator, *other.process, other.operation->site);
  if (calls_by(locator, *other.process, own) == 0) return std::nullopt;
  // Lightning evaluates from inside its loop over the batches, once it has run out of batches.
  const auto evaluates = [](const Path& path) { return passes(path.frames, Landmark::kEvaluation); };
  const bool other_went_to_evaluate = evaluates(others) && !evaluates(own) && !evaluates(before);
  const Path step(locator, process, process.steps.site);
  std::optional<LongerLoop> found;
  for (const Path::Block& block : own.blocks()) {
    if (block.lines.kind != BlockKind::kLoop || !before.is_within(own, block)) continue;
    if (others.is_within(own, block) && !other_went_to_evaluate) break;
    found = {own.frames[block.depth], step.is_within(own, block)};
    found->head.line = block.lines.first_line;
    if (found->has_steps) break;
  }
  return found;
}

std::optional<uint64_t> step_of(const Process& process, Site site, int64_t time_ns) {
  const std::optional<uint64_t> step = process.steps.at(time_ns);
  // A backward pass is counted as a step when it begins, so a call inside it belongs to an unfinished step.
  const bool is_unfinished = step > 0U && process.steps.basis == Steps::Basis::kBackward &&
                             passes(process.stacks.python(site.python), Landmark::kBackward);
  return is_unfinished ? *step - 1 : step;
}

}  // namespace gputrace
