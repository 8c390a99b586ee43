#include "analyzers/sources/logs/log.hpp"

#include <fmt/core.h>
#include <sys/stat.h>

#include <ctime>
#include <utility>

#include "analyzers/sources/dumps/plain_data.hpp"
#include "analyzers/sources/logs/lines.hpp"
#include "analyzers/sources/logs/stamps.hpp"
#include "analyzers/sources/logs/tracebacks.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

// After a line that shows trouble, this many lines are parsed in full.
constexpr uint64_t kCloseLook = 300;
constexpr size_t kLongestQuote = 400, kLongestKnownPrefix = 48, kMostStamps = 1 << 12;

std::optional<Match> last_wording(std::string_view wording, std::string_view text) {
  return find_wording(wording, slice(text, text.rfind(slice(wording, 0, wording.find('{')))));
}

// "rank_3.log", or torchrun's "attempt_0/3/stderr.log".
void read_path(LogFile& file) {
  for (const std::string_view wording : {"rank{#rank}", "rank_{#rank}", "rank-{#rank}", "rank.{#rank}"}) {
    const std::string_view name = base_name(file.path);
    const auto match = contains(name, "node") ? std::nullopt : last_wording(wording, name);
    if (match && match->small_number("rank") < limits::kRanks)
      file.rank = std::max(match->small_number("rank"), file.rank);
  }
  if (const auto match = last_wording("attempt_{#}/{#local}/", file.path))
    file.local_rank = std::clamp(match->small_number("local"), -1, limits::kRanks - 1);
  struct stat status {};
  const bool is_dated = file.path != "-" && stat(file.path.c_str(), &status) == 0 && S_ISREG(status.st_mode);
  file.written_ns = kSecond * std::clamp<int64_t>(is_dated ? status.st_mtime : time(nullptr), 1 << 28, UINT32_MAX);
}

class Reader {
 public:
  Reader(Logs& logs, LogFile& file) : logs_(logs), file_(file) {}

  void take(uint64_t number, std::string_view line) {
    if (line.starts_with("{\"") && take_json(number, line)) return;
    if (!wrapped_.empty() && take_wrapped(line)) return;
    const std::optional<Match> first = next_match(line);
    if (close_look_ == 0 && !first) {
      file_.output.lines += line.empty() ? 0 : 1;
      return;
    }
    for (std::string_view rest = slice(line, 0, limits::kLogLine); !rest.empty();) {
      const size_t end = end_of_first_rank(rest);
      take_closely(number, rest.substr(0, end), end == line.size() ? first : std::nullopt);
      rest.remove_prefix(end);
    }
  }

 private:
  Stream& stream_of(const OriginOf<std::string_view>& origin) {
    Stream*& stream = streams_[{std::string(origin.label), origin.task}];
    if (stream != nullptr) return *stream;
    logs_.keep(sizeof(Stream) + 1024);
    return *(stream = &logs_.streams.emplace_back(Stream{&file_, {std::string(origin.label), origin.task}}));
  }

  // `match` is the first match in the text, if the caller has already found it.
  void take_closely(uint64_t number, std::string_view text, std::optional<Match> match = std::nullopt) {
    constexpr int kMostTries = 8;
    Prefixed parts = split_prefixes(text);
    const size_t prefix = text.size() - parts.text.size();
    if (match && match->start >= prefix)
      match->start -= prefix;
    else
      match = next_match(parts.text);
    // Any text may look like a label, so a new stream is created only for a line that also matches a wording.
    const auto known = streams_.find({std::string(parts.origin.label), parts.origin.task});
    if (!match && known == streams_.end()) return count_output(parts.text);
    const HeardLine line{logs_,  file_, known != streams_.end() ? *known->second : stream_of(parts.origin),
                         number, text,  parts};
    const bool is_of_nccl =
        match && match->kind >= LogLine::kNcclWarning && match->kind <= LogLine::kNcclVersion && parts.speaker.pid != 0;
    bool is_understood = !is_of_nccl && (read_watchdog_frame(line) || tracebacks_.go_on(line));
    // multiprocessing's launcher gives a worker's end as the message of its own exception.
    if (is_understood && match && match->kind == LogLine::kWorkerEnded) read_launcher_line(line, *match);
    for (int tries = 0; !is_understood && match && tries < kMostTries; ++tries) {
      if (!match->is_whole && wrapped_.empty()) std::tie(wrapped_, wrapped_at_) = std::pair(text, number);
      is_understood = match->is_whole && (read_nccl_line(line, *match) || tracebacks_.begin(line, *match) ||
                                          read_watchdog_line(line, *match) || read_launcher_line(line, *match) ||
                                          read_kernel_line(line, *match));
      if (!is_understood) match = next_match(parts.text, match->start + 1);
    }
    // A paste may have lost the newlines between torchrun's lines.
    while (is_understood && match && match->kind == LogLine::kWorkerStopped) {
      match = next_match(parts.text, match->start + 1);
      if (match) read_launcher_line(line, *match);
    }
    if (!is_understood) return count_output(parts.text);
    file_.is_recognised = true;
    if (!is_of_nccl || (match && match->kind == LogLine::kNcclWarning)) close_look_ = kCloseLook;
  }

  void count_output(std::string_view text) {
    if (close_look_ == 0 || text.find_first_not_of(" \t") == std::string_view::npos) return;
    --close_look_;
    if (is_parting_noise(text)) return;
    ++file_.output.lines;
    if (shows_progress(text)) ++file_.output.progress;
  }

  // Tries to join a wrapped line to its start. A terminal wraps anywhere, while an editor replaces a space.
  bool take_wrapped(std::string_view line) {
    constexpr uint64_t kLongest = 1024;
    const std::string start = std::exchange(wrapped_, "");
    for (const char* gap : {"", " "}) {
      const std::string joined = start + gap + std::string(slice(line, 0, kLongest));
      std::optional<Match> match = next_match(joined);
      while (match && match->kind != LogLine::kWorkTimedOut) match = next_match(joined, match->start + 1);
      if (!match || !match->is_whole) continue;
      take_closely(wrapped_at_, joined);
      return true;
    }
    // The line may wrap again. If the first part ends in a comma, a space was lost after it.
    if (start.size() < kLongest && !next_match(line))
      wrapped_ =
          start + (start.ends_with(',') && !line.starts_with(' ') ? " " : "") + std::string(slice(line, 0, kLongest));
    return false;
  }

  // Docker's log, and torchrun's error.json.
  bool take_json(uint64_t number, std::string_view line) try {
    const bool is_dockers = line.starts_with("{\"log\":");
    if (is_in_json_ || (!is_dockers && !line.starts_with("{\"message\":")) || (!is_dockers && number != 1))
      return false;
    const PlainData data = PlainData::from_json(line);
    const Plain message = data.find(data.root, "message");
    std::string_view text = data.find(data.root, "log").text();
    if (!is_dockers) text = data.find(data.find(message, "extraInfo"), "py_callstack").text();
    if (text.empty()) return false;
    file_.is_error_file = !is_dockers;
    is_in_json_ = true;
    while (!text.empty()) take(number, take_until(text, '\n'));
    is_in_json_ = false;
    return true;
  } catch (const InputError&) {
    if (is_in_json_) throw;
    return false;
  }

  Logs& logs_;
  LogFile& file_;
  Tracebacks tracebacks_;
  std::map<OriginOf<std::string>, Stream*> streams_;
  uint64_t close_look_ = 0;
  std::string wrapped_;
  uint64_t wrapped_at_ = 0;
  bool is_in_json_ = false;
};

}  // namespace

void Logs::keep(size_t bytes) {
  bytes_kept += bytes;
  if (bytes_kept > limits::kLogBytesKept) {
    throw InputError(fmt::format("the logs tell of more failures than fit in {} MiB, which is the limit; give fewer",
                                 limits::kLogBytesKept >> 20));
  }
}

Voice& HeardLine::voice_of(const SpeakerOf<std::string_view>& speaker) const {
  const SpeakerOf<std::string> key{speaker.rank, speaker.local_rank, speaker.pid, std::string(speaker.host)};
  if (const auto known = stream.voices.find(key); known != stream.voices.end()) return known->second;
  if (++logs.voice_count > limits::kLogVoices)
    throw InputError(fmt::format("the logs tell of over {} processes, which is the limit", limits::kLogVoices));
  logs.keep(sizeof(Voice));
  return stream.voices.emplace(key, Voice{&stream, key}).first->second;
}

Said HeardLine::said() const {
  // A file may have been copied long after it was written.
  constexpr int64_t kHalfAYear = 180 * 86'400 * kSecond;
  const int64_t latest_ns = file.stamps.empty() ? file.written_ns : file.stamps.back().second + kHalfAYear;
  if (const std::optional<Stamp> stamp = find_stamp(whole, latest_ns))
    keep_latest(logs, file.stamps, std::pair(number, stamp->time_ns), kMostStamps, 0);
  // A long prefix, such as a progress bar, is left out of the quotation.
  const std::string_view text = whole.size() - parts.text.size() < kLongestKnownPrefix ? whole : parts.text;
  return {&file, number, std::string(slice(text, text.find_first_not_of(' '), kLongestQuote)), file.output};
}

int64_t Said::time_ns() const {
  constexpr int64_t kForEachLine = 1000;
  const auto next = std::ranges::lower_bound(file->stamps, line, {}, &std::pair<uint64_t, int64_t>::first);
  std::pair<uint64_t, int64_t> nearest(0, file->written_ns);
  if (!file->stamps.empty()) nearest = next != file->stamps.end() ? *next : file->stamps.back();
  return nearest.second + static_cast<int64_t>(line - nearest.first) * kForEachLine;
}

void read_log(const std::string& path, Logs& logs, const std::function<void(uint64_t)>& progress) {
  LogFile& file = logs.files.emplace_back(LogFile{path});
  read_path(file);
  if (path == "-") file.path = "standard input";
  Reader reader(logs, file);
  file.is_cut_off = !read_lines(
      path, [&](uint64_t number, std::string_view line) { reader.take(number, line); }, progress);
}

}  // namespace gputrace
