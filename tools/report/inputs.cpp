#include "tools/report/inputs.hpp"

#include <filesystem>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/knowledge/launchers.hpp"
#include "analyzers/sources/untraced.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/reader/gzip.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/reader/pack.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

enum class Input { kTrace, kDump, kLog };

bool has_ending(std::string_view name, std::initializer_list<std::string_view> endings) {
  if (name.ends_with(".gz")) name.remove_suffix(3);
  return std::ranges::any_of(endings, [&](std::string_view ending) { return name.ends_with(ending); });
}

// Whatever is neither a dump nor text goes to the reader of traces, which says what is wrong with it.
Input kind_of(const std::string& path) {
  std::error_code error;
  const fs::file_status status = fs::status(path, error);
  if (has_ending(path, {".bin", ".pack"}) || error || fs::is_directory(status)) return Input::kTrace;
  if (!fs::is_regular_file(status)) return fs::is_fifo(status) || path == "/dev/stdin" ? Input::kLog : Input::kTrace;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  char buffer[4096];
  const std::string_view start = file ? read_content_start(file.get(), buffer) : kPackMagic;
  if (start.starts_with(kPackMagic) || start.starts_with(std::string_view(wire::kMagic, sizeof wire::kMagic)))
    return Input::kTrace;
  const bool is_pickle = start.size() > 1 && start[0] == '\x80' && start[1] >= 2 && start[1] <= 5;
  const bool is_object = slice(start, start.find_first_not_of(" \r\n\xef\xbb\xbf")).starts_with('{');
  if (is_pickle || (is_object && (contains(start, "\"pg_config\"") || contains(start, "seq_id\""))))
    return Input::kDump;
  // A log that was cut while it was open starts with zeros.
  const auto is_binary = [](unsigned char byte) {
    return byte != 0 && byte < ' ' && !contains("\b\t\n\v\f\r\033", {reinterpret_cast<char*>(&byte), 1});
  };
  const bool is_wide = start.starts_with("\xff\xfe") || start.starts_with("\xfe\xff");
  const bool is_tar = slice(start, 257).starts_with("ustar");
  const bool is_text = !is_tar && std::ranges::count_if(start, is_binary) <= std::ssize(start) / 64;
  return is_wide || is_text ? Input::kLog : Input::kTrace;
}

bool holds_traces(const std::string& folder) try {
  return !find_traces({folder}).runs.empty();
} catch (const InputError&) {
  return false;
}

bool has_content(const fs::path& folder) {
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    if (std::error_code ignored; entry->is_regular_file(ignored) && entry->file_size(ignored) != 0) return true;
  }
  return false;
}

// As deep as torchrun's logs lie. A project's whole tree is not to be searched, so only the nearest count.
void add_folder(const fs::path& folder, int depth_left, Selection& selection) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error))
    entries.push_back(entry->path());
  std::ranges::sort(
      entries, [](const fs::path& one, const fs::path& other) { return strverscmp(one.c_str(), other.c_str()) < 0; });
  const size_t before = selection.logs.size() + selection.dumps.size();
  std::vector<fs::path> subfolders;
  for (const fs::path& path : entries) {
    const std::string name = path.filename();
    if (name.starts_with('.')) continue;
    if (fs::is_directory(path, error)) {
      const bool follows_an_attempt =
          !subfolders.empty() && subfolders.back().filename().native().starts_with("attempt_");
      if (follows_an_attempt && name.starts_with("attempt_")) {
        if (!has_content(path)) continue;
        subfolders.pop_back();
      }
      subfolders.push_back(path);
    }
    const bool is_named_like_log = has_ending(name, {".log", ".out", ".err", ".txt", "error.json", "dmesg", "syslog"});
    const std::string_view stem = slice(name, 0, name.find_last_of("0123456789") + 1);
    const bool is_named_like_dump =
        !stem.empty() && (stem.size() == name.size() || has_ending(name, {"", ".json", ".pkl", ".pickle"}));
    if (!fs::is_regular_file(path, error) || (!is_named_like_log && !is_named_like_dump)) continue;
    const Input kind = kind_of(path);
    if (kind == Input::kDump && is_named_like_dump) selection.dumps.push_back(path);
    if (kind == Input::kLog && is_named_like_log) selection.logs.push_back(path);
  }
  const bool has_found = selection.logs.size() + selection.dumps.size() != before;
  for (const fs::path& subfolder : subfolders) {
    if (depth_left != 0 && (!has_found || subfolder.filename() == "logs"))
      add_folder(subfolder, depth_left - 1, selection);
  }
}

Recording read_dump_file(const std::string& path, RankLists& lists) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0)
    throw InputError(fmt::format("cannot read {}: {}", path, strerror(errno)));
  const Descriptor unpacked(is_gzipped(file.get()) ? gunzip(path, file.get(), limits::kDumpBytes) : -1);
  const int content = unpacked ? unpacked.get() : file.get();
  const auto size = static_cast<uint64_t>(lseek(content, 0, SEEK_END));
  if (size > limits::kDumpBytes)
    throw InputError(fmt::format("{} is over {}, which is the limit for a dump", path, byte_size(limits::kDumpBytes)));
  std::string bytes(size, '\0');
  if (pread(content, bytes.data(), size, 0) != std::ssize(bytes))
    throw InputError(fmt::format("cannot read all of {}", path));
  Recording dump = read_dump(path, bytes, lists);
  dump.written_ns = std::clamp<int64_t>(status.st_mtim.tv_sec, 0, UINT32_MAX) * kSecond + status.st_mtim.tv_nsec;
  return dump;
}

Logs read_logs(const std::vector<std::string>& paths) {
  const auto size_of = [](const std::string& path) {
    std::error_code error;
    const uint64_t size = fs::file_size(path, error);
    return error ? 0 : size;
  };
  uint64_t total = 0, done = 0;
  for (const std::string& path : paths) total += size_of(path);
  ProgressLine progress("reading MiB", total >> 20);
  Logs logs;
  for (const std::string& path : paths) {
    read_log(path, logs, [&](uint64_t bytes) { progress.show((done + bytes) >> 20); });
    done += size_of(path);
  }
  return logs;
}

}  // namespace

Selection select_with_logs(const Choice& choice) {
  Selection others;
  Choice of_traces{{}, choice.run, choice.attempt};
  std::set<fs::path> seen;
  for (const std::string& path : choice.paths) {
    std::error_code error;
    const size_t before = others.logs.size() + others.dumps.size();
    const Input kind = path == "-" ? Input::kLog : kind_of(path);
    if (kind != Input::kTrace && !seen.insert(fs::absolute(path, error).lexically_normal()).second) continue;
    if (kind != Input::kTrace) (kind == Input::kLog ? others.logs : others.dumps).push_back(path);
    if (fs::is_directory(path, error) && !holds_traces(path)) {
      add_folder(path, 4, others);
      if (others.searched_folder.empty()) others.searched_folder = path;
    }
    if (others.logs.size() + others.dumps.size() == before) of_traces.paths.push_back(path);
  }
  if (choice.paths.size() > 1) others.searched_folder.clear();
  if (of_traces.paths.empty() && !choice.paths.empty()) {
    if (!choice.run.empty() || choice.attempt)
      throw InputError("--run and --attempt choose among traces, and none was given");
    return others;
  }
  Selection selection = select(of_traces);
  selection.logs = std::move(others.logs);
  selection.dumps = std::move(others.dumps);
  return selection;
}

std::vector<Gap> read_logs_and_dumps(const Selection& selection, std::vector<std::unique_ptr<Process>>& processes) {
  if (selection.logs.empty() && selection.dumps.empty()) return {};
  RankLists lists;
  std::vector<Recording> dumps(selection.dumps.size());
  const std::vector<std::string> problems = read_in_parallel("reading dump", selection.dumps, [&](size_t index) {
    dumps[index] = read_dump_file(selection.dumps[index], lists);
  });
  std::erase_if(dumps, [](const Recording& dump) { return dump.rank < 0; });
  const Logs logs = read_logs(selection.logs);
  const bool has_nothing =
      dumps.empty() && processes.empty() && std::ranges::none_of(logs.files, &LogFile::is_recognised);
  if (has_nothing && !selection.searched_folder.empty())
    throw InputError(
        fmt::format("there is no trace in {}, and no log or dump that gputrace knows", selection.searched_folder));
  if (has_nothing && !problems.empty()) throw InputError(problems.front());
  std::vector<Gap> gaps = add_untraced(logs, std::move(dumps), processes);
  if (!problems.empty()) gaps.push_back({"unreadable", {}, join(problems, "; ", 3), true});
  return gaps;
}

std::optional<Gap> gap_of_untraced(const Job& job, Ending ending) {
  Processes untraced;
  for (const auto& process : job.processes) {
    if (!process->provenance.is_traced) untraced.push_back(process.get());
  }
  if (untraced.empty() && job.has_traces()) return std::nullopt;
  std::string who = job.has_traces() ? names_of(untraced) + ": " : "";
  const bool has_dumps = std::ranges::any_of(untraced, [](const Process* one) { return one->provenance.has_dump; });
  if (ending == Ending::kHung && !has_dumps) who += "if the job left Flight Recorder dumps, give those too; ";
  who +=
      "logs and dumps show less than a trace; next time, start the job on each node as `gputrace run -- YOUR COMMAND`";
  if (const std::string_view recipe = recipe_for_job(job); !recipe.empty())
    who += fmt::format(". Note that {}", recipe);
  return Gap{"untraced", ranks_of(untraced), who, ending != Ending::kSucceeded};
}

}  // namespace gputrace
