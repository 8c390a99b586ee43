#include "analyzers/sources/logs/tracebacks.hpp"

#include "analyzers/knowledge/knowledge.hpp"
#include "analyzers/knowledge/printed_names.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostErrors = 6, kMostFrames = 64, kLongestText = 256;
// After this many lines from other voices, an unfinished traceback is taken to have been cut off.
constexpr uint64_t kPatience = 5000;

std::string_view trimmed(std::string_view text) {
  text = slice(text, text.find_first_not_of(" \t"));
  return slice(text, 0, text.find_last_not_of(" \t") + 1);
}

// "torch.OutOfMemoryError" of a line that starts with a dotted name and a colon, or is only that.
std::string_view leading_name(std::string_view text) {
  const auto is_of_name = [](unsigned char letter) { return isalnum(letter) != 0 || letter == '_' || letter == '.'; };
  const std::string_view name = text.substr(0, std::ranges::find_if_not(text, is_of_name) - text.begin());
  const std::string_view rest = text.substr(name.size());
  return rest.empty() || rest == ":" || rest.starts_with(": ") ? slice(name, 0, kLongestText) : "";
}

bool sounds_like_exception(std::string_view name) {
  return name.ends_with("Error") || name.ends_with("Exception") || name.ends_with("Interrupt") ||
         name.ends_with("Exit");
}

// "StopIteration", "queue.Empty" or "socket.timeout", but not "INFO" or "wandb".
bool may_be_exception(std::string_view name) {
  const auto is_lower = [](unsigned char letter) { return islower(letter) != 0; };
  return std::ranges::any_of(name, is_lower) && !name.ends_with('.') &&
         (contains(name, ".") || isupper(static_cast<unsigned char>(name.front())) != 0);
}

// Removes a prefix such as a logger's level and time. Its digits may differ from those in `prefix`.
std::string_view without_prefix_like(std::string_view text, std::string_view prefix) {
  const auto are_alike = [](unsigned char one, unsigned char other) {
    return one == other || (isdigit(one) != 0 && isdigit(other) != 0);
  };
  const bool has_it = std::ranges::equal(slice(text, 0, prefix.size()), prefix, are_alike);
  return has_it ? text.substr(prefix.size()) : text;
}

// Any program may print "SomeError: ..." without a traceback, so such a line counts only if it is about GPUs, ranks or
// workers.
bool concerns_us(std::string_view type, std::string_view message) {
  using enum Meaning;
  const Meanings meanings = meanings_of(type, message);
  return std::ranges::any_of(std::array{kAboutCuda, kAboutNccl, kBetweenRanks, kOutOfMemory, kChildDied,
                                        kOutOfSharedMemory, kUnreducedGradients},
                             [&](Meaning meaning) { return meanings.has(meaning); });
}

void append_line(std::string& message, std::string_view line) {
  if (message.size() < limits::kLogMessage) message.append("\n").append(slice(line, 0, limits::kLogMessage / 4));
}

}  // namespace

Tracebacks::State& Tracebacks::state_of(const HeardLine& line) {
  const auto [state, is_new] = states_.try_emplace(&line.voice());
  if (is_new) line.logs.keep(sizeof(State));
  if (line.number - state->second.last_line > kPatience) state->second = {};
  return state->second;
}

void Tracebacks::open(const HeardLine& line, State& state, std::string_view before) {
  if (state.place == Place::kInFrames && state.has_heading) {
    ++state.unfinished;
    state.is_interleaved = true;
    return;
  }
  State next{.place = Place::kInFrames, .unfinished = 1};
  next.is_original = before.ends_with("Original ") && !line.voice().errors.empty();
  next.is_ignored = state.next_how == Raised::kReported;
  next.error.how = state.next_how.value_or(Raised::kUncaught);
  next.error.rank = next.is_original ? state.error.rank : state.next_rank;
  if (trimmed(before) == "traceback :" && !line.stream.ends.empty())
    next.error.rank = line.stream.ends.back().rank;
  else if (!next.is_original && !trimmed(before).empty())
    next.unknown_prefix = slice(before, 0, kLongestText);
  next.error.is_surely_fatal = line.parts.is_from_hook || next.error.rank >= 0;
  state = std::move(next);
}

void Tracebacks::add_frame(const HeardLine& line, State& state, const Match& match, std::string_view text) {
  constexpr std::string_view kIn = ", in ";
  Frame frame;
  frame.file = slice(match.text("file"), 0, kLongestText);
  frame.line = match.small_number("line");
  frame.function = trimmed(slice(match.text("rest"), kIn.size(), kLongestText));
  state.frame_indent = text.find_first_not_of(' ');
  std::vector<Frame>& frames = state.error.frames;
  const auto is_same = [&](const Frame& other) { return other.line == frame.line && other.file == frame.file; };
  if (state.is_interleaved && std::ranges::any_of(frames, is_same)) return;
  if (frames.size() == kMostFrames) frames.erase(frames.begin() + kMostFrames / 2);
  frames.push_back(std::move(frame));
  state.last_line = line.number;
}

void Tracebacks::close(const HeardLine& line, State& state, std::string_view type, std::string_view message) {
  PrintedError error = state.error;
  error.at = line.said();
  error.type = slice(type, type.rfind('.') + 1);
  error.message = slice(message, 0, limits::kLogMessage);
  state.place = --state.unfinished > 0 ? Place::kInFrames : Place::kInMessage;
  state.takes_next_line = error.message.empty() || error.message.ends_with(':');
  state.last_line = line.number;
  if (state.is_ignored) return;
  std::vector<PrintedError>& errors = line.voice().errors;
  size_t bytes = error.at.text.size() + error.message.size();
  for (const Frame& frame : error.frames) bytes += sizeof frame + frame.file.size() + frame.source.size();
  keep_latest(line.logs, errors, std::move(error), kMostErrors, bytes);
  if (!state.is_original || errors.size() < 2) return;
  // A worker's exception was raised before the one that quotes it.
  PrintedError &outer = errors.end()[-2], &inner = errors.back();
  inner.how = Raised::kReported;
  append_line(outer.message, inner.type + ": " + inner.message);
  outer.at = inner.at;
  std::swap(outer, inner);
}

bool Tracebacks::go_on_in_frames(const HeardLine& line, State& state, std::string_view text) {
  const std::string_view words = trimmed(text), name = leading_name(words);
  const size_t indent = text.find_first_not_of(' ');
  if (words.empty() || words.starts_with("File \"") || contains(words, "Traceback (")) return false;
  const bool is_outdented = !state.error.frames.empty() && indent < state.frame_indent;
  if (sounds_like_exception(name) || (state.has_heading && is_outdented && may_be_exception(name))) {
    close(line, state, name, slice(words, name.size() + 2));
    return true;
  }
  if (is_outdented && !state.has_heading) state.place = Place::kOutside;
  if (is_outdented || state.error.frames.empty()) return false;
  std::string& source = state.error.frames.back().source;
  if (source.empty() && !state.is_interleaved && words.find_first_not_of("^~ ") != std::string_view::npos)
    source = slice(words, 0, kLongestText);
  return true;
}

bool Tracebacks::go_on_in_message(const HeardLine& line, State& state, std::string_view text) {
  const std::string_view words = trimmed(text);
  if (words.empty()) return true;
  const bool is_of_stack = words.starts_with("frame #");
  const std::optional<Match> match = next_match(words);
  const bool is_news = match && match->kind != LogLine::kErrorLine && match->kind != LogLine::kCudaError;
  if (is_of_stack) return true;
  if (is_news || (!state.takes_next_line && !continues_a_message(words) && !line.parts.is_from_hook)) {
    state.place = Place::kOutside;
    return false;
  }
  std::vector<PrintedError>& errors = line.voice().errors;
  if (!state.is_ignored && !errors.empty()) {
    append_line(errors.back().message, words);
    if (state.is_original && errors.size() > 1) append_line(errors.end()[-2].message, words);
    if (announces_next_line(words) || !state.takes_next_line) errors.back().at.before = line.file.output;
    // Cite NCCL's own message, which says more than the framework's line above it.
    if (state.takes_next_line && contains(errors.back().message, "Last error:")) errors.back().at = line.said();
  }
  state.takes_next_line = announces_next_line(words);
  state.last_line = line.number;
  return true;
}

bool Tracebacks::go_on(const HeardLine& line) {
  if (states_.empty()) return false;
  // Of a message that C++ logs, only the first line has its rank.
  const SpeakerOf<std::string_view>& speaker = line.parts.speaker;
  if (logging_ != nullptr && logging_->stream == &line.stream && speaker.rank < 0 && logging_->speaker.rank >= 0 &&
      speaker.local_rank == logging_->speaker.local_rank) {
    HeardLine continued = line;
    continued.parts.speaker.rank = logging_->speaker.rank;
    State& its = state_of(continued);
    if (its.place == Place::kInMessage && go_on_in_message(continued, its, line.parts.text)) return true;
    logging_ = nullptr;
  }
  State& state = state_of(line);
  const std::string_view text = without_prefix_like(line.parts.text, state.unknown_prefix);
  switch (state.place) {
    case Place::kInFrames:
      return go_on_in_frames(line, state, text);
    case Place::kInMessage:
      return go_on_in_message(line, state, text);
    default:
      return false;
  }
}

bool Tracebacks::begin(const HeardLine& line, const Match& match) {
  if (match.kind > LogLine::kUncaughtThrow && match.kind != LogLine::kSpawnedError &&
      match.kind != LogLine::kWatchdogError)
    return false;
  State& state = state_of(line);
  const std::string_view before = slice(line.parts.text, 0, match.start);
  const std::string_view text = without_prefix_like(line.parts.text, state.unknown_prefix);
  switch (match.kind) {
    case LogLine::kTraceback:
      open(line, state, before);
      state.has_heading = true;
      break;
    case LogLine::kFrame:
      // faulthandler's frames have no comma there, and lead to no exception.
      if (!match.text("rest").empty() && !match.text("rest").starts_with(',')) return true;
      if (state.place != Place::kInFrames) open(line, state, before);
      add_frame(line, state, match, text);
      break;
    case LogLine::kChained:
      state.next_how = state.is_ignored ? Raised::kReported : state.error.how;
      state.next_rank = state.error.rank;
      if (!state.is_ignored && !line.voice().errors.empty()) line.voice().errors.back().how = Raised::kCause;
      break;
    case LogLine::kIgnoredException:
      state.next_how = Raised::kReported;
      break;
    case LogLine::kThreadException:
      state.next_how = Raised::kUncaughtInThread;
      break;
    case LogLine::kSpawnedError:
      state.next_rank = match.small_number("rank");
      line.stream.has_launcher = true;
      break;
    case LogLine::kErrorLine: {
      const std::string_view words = slice(line.parts.text, before.find_last_of(" ]") + 1), name = leading_name(words);
      const std::string_view message = slice(words, name.size() + 2, limits::kLogMessage);
      const bool starts_line = trimmed(before).size() <= name.size();
      if (name.size() <= std::string_view("Error").size() || !starts_line ||
          (!line.parts.is_from_hook && !concerns_us(name, message)))
        return false;
      state = {};
      state.error.is_surely_fatal = line.parts.is_from_hook;
      close(line, state, name, message);
      break;
    }
    case LogLine::kCudaError:
      // A program may print it as data, in quotes.
      if (!ends_all_gpu_work(line.parts.text) ||
          std::ranges::count(before, '\'') % 2 + std::ranges::count(before, '"') % 2 != 0)
        return false;
      state = {};
      close(line, state, "error", trimmed(line.parts.text));
      break;
    case LogLine::kUncaughtThrow:
    case LogLine::kWatchdogError: {
      const std::optional<Match> inner = next_match(match.text("message"));
      const bool quotes_watchdog =
          inner && inner->kind >= LogLine::kWorkTimedOut && inner->kind <= LogLine::kFailedStack;
      if (quotes_watchdog) return false;
      state = {};
      state.error.is_surely_fatal = true;
      const bool is_watchdogs = match.kind == LogLine::kWatchdogError;
      // std::terminate prints the watchdog's message again, without the rank's prefix.
      state.is_ignored = is_watchdogs && contains(before, "what():") && line.stream.voices.size() > 1;
      close(line, state, is_watchdogs ? "DistBackendError" : "C++ exception", match.text("message"));
      logging_ = &line.voice();
      break;
    }
    default:
      return false;
  }
  state.last_line = line.number;
  return true;
}

}  // namespace gputrace
