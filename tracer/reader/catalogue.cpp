#include "tracer/reader/catalogue.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <set>

#include "tracer/reader/copied_trace.hpp"
#include "tracer/reader/disjoint_sets.hpp"
#include "tracer/reader/pack.hpp"
#include "tracer/reader/spooled_traces.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

constexpr int kDeepestFolder = 2;

int open_input(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file >= 0) return file;
  throw InputError(fmt::format("cannot read {}: {}{}", path, strerror(errno),
                               errno == EACCES ? "; its owner can share later traces with GPUTRACE_MODE=0644" : ""));
}

size_t read_fully(int file, uint64_t offset, std::span<char> into) {
  size_t done = 0;
  for (ssize_t got = 0; done < into.size() &&
                        (got = pread(file, &into[done], into.size() - done, static_cast<off_t>(offset + done))) > 0;)
    done += got;
  return done;
}

class Finder {
 public:
  void add_path(const std::string& path) {
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (status.type() == fs::file_type::not_found) {
      throw InputError(fmt::format(
          "there is no {}. A trace appears once a job that runs under `gputrace run` or "
          "LD_PRELOAD=libgputrace.so calls CUDA; it goes to the job's working folder, or to GPUTRACE_OUTPUT",
          path));
    }
    if (fs::is_directory(status)) return add_folder(path, kDeepestFolder, "");
    if (!error && !fs::is_regular_file(status))
      throw InputError(fmt::format("{} is not a regular file; save what it holds to one first", path));
    const size_t before = sources.size();
    try {
      add_file(path, true);
    } catch (const InputError& problem) {
      add_folder(fs::path(path).parent_path(), 0, "");
      throw InputError(
          fmt::format("{}{}", problem.what(),
                      sources.size() > before ? ". Its folder holds other traces; give the folder to read those" : ""));
    }
    for (size_t i = before; i < sources.size(); ++i) sources[i].named = true;
    const std::string name = fs::path(path).filename();
    const bool is_pack = sources.size() == before || sources.back().pack_offset != 0;
    if (!is_pack) add_folder(fs::path(path).parent_path(), 0, name.substr(0, name.find('.')) + '.');
  }

  std::vector<Source> sources;
  std::vector<std::string> problems;

 private:
  void add_file(const std::string& path, bool must_be_trace) {
    const Descriptor file(open_input(path));
    char buffer[sizeof(wire::Header)];
    const std::string_view start(buffer, read_fully(file.get(), 0, buffer));
    if (start.starts_with(kPackMagic)) {
      for (Source& source : list_pack(path, file.get(), problems)) sources.push_back(std::move(source));
    } else if (must_be_trace || start.starts_with(std::string_view(wire::kMagic, sizeof wire::kMagic))) {
      sources.push_back({path, parse_header(path, start)});
    }
  }

  // Other files in the folder are none of our business, unless they are named like a trace.
  void add_folder(const fs::path& folder, int depth_left, const std::string& stem) {
    if (!visited_.emplace(folder, depth_left).second) return;
    std::error_code error;
    std::vector<fs::path> subfolders;
    const size_t before = sources.size();
    for (fs::directory_iterator entry(folder.empty() ? "." : folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const std::string name = entry->path().filename();
      std::error_code ignored;
      if (name.starts_with('.')) continue;
      if (entry->is_directory(ignored)) subfolders.push_back(folder / name);
      if (!entry->is_regular_file(ignored)) continue;
      const bool named_like_trace = name.starts_with(stem.empty() ? "trace." : stem) && name.ends_with(".bin");
      try {
        add_file(folder / name, named_like_trace);
      } catch (const InputError& problem) {
        if (named_like_trace || access((folder / name).c_str(), R_OK) == 0) problems.emplace_back(problem.what());
      }
    }
    if (error && depth_left == kDeepestFolder)
      problems.push_back(fmt::format("cannot list {}: {}", folder.string(), error.message()));
    // A folder per host or per rank is common; a project's whole tree is not to be searched.
    if (sources.size() != before || depth_left == 0) return;
    for (const fs::path& subfolder : subfolders) add_folder(subfolder, depth_left - 1, stem);
  }

  std::set<std::pair<fs::path, int>> visited_;
};

// A file may be given twice, or lie beside a copy or a pack of itself. The named one wins, then the fuller one.
void remove_duplicates(std::vector<Source>& sources) {
  const auto key = [](const Source& source) {
    return std::pair(source.header.identity.nonce, source.header.identity.pid);
  };
  const auto merit = [](const Source& source) {
    return std::tuple(source.named, source.header.clock.last_seen_ns, source.pack_offset == 0);
  };
  std::sort(sources.begin(), sources.end(),
            [&](const Source& a, const Source& b) { return key(a) != key(b) ? key(a) < key(b) : merit(a) > merit(b); });
  sources.erase(
      std::unique(sources.begin(), sources.end(), [&](const Source& a, const Source& b) { return key(a) == key(b); }),
      sources.end());
}

// Nodes that were started separately have different run ids. They share a communicator, or else a rendezvous
// address while they hold different ranks at the same time.
DisjointSets group_into_runs(const std::vector<Source>& sources) {
  constexpr int64_t kStartSpreadNs = 600'000'000'000;
  DisjointSets runs(sources.size());
  std::map<std::string_view, size_t> by_id;
  std::map<uint64_t, size_t> by_communicator;
  for (size_t i = 0; i < sources.size(); ++i) {
    const wire::Identity& identity = sources[i].header.identity;
    runs.join(by_id.emplace(field_text(identity.run_id), i).first->second, i);
    if (identity.first_communicator != 0)
      runs.join(by_communicator.emplace(identity.first_communicator, i).first->second, i);
  }
  struct Part {
    int64_t started_ns;
    size_t member;
    std::set<int> ranks;
  };
  std::map<uint64_t, std::map<size_t, Part>> by_rendezvous;
  for (size_t i = 0; i < sources.size(); ++i) {
    const wire::Identity& identity = sources[i].header.identity;
    if (identity.rendezvous == 0) continue;
    by_rendezvous[identity.rendezvous]
        .try_emplace(runs.root(i), Part{identity.run_started_ns, i})
        .first->second.ranks.insert(identity.rank);
  }
  for (auto& [rendezvous, parts_by_root] : by_rendezvous) {
    std::vector<Part> parts;
    for (auto& [root, part] : parts_by_root) parts.push_back(std::move(part));
    std::sort(parts.begin(), parts.end(), [](const Part& a, const Part& b) { return a.started_ns > b.started_ns; });
    for (size_t whole = 0, i = 1; i < parts.size(); ++i) {
      const bool clash = std::any_of(parts[i].ranks.begin(), parts[i].ranks.end(),
                                     [&](int rank) { return parts[whole].ranks.contains(rank); });
      if (clash || parts[whole].started_ns - parts[i].started_ns > kStartSpreadNs) {
        whole = i;
        continue;
      }
      runs.join(parts[whole].member, parts[i].member);
      parts[whole].ranks.merge(parts[i].ranks);
    }
  }
  return runs;
}

Trace read_packed(const Source& source, int file) {
  const std::string bytes = unpack(source, file);
  // Or it would pass for a trace that was made here, which is trusted more.
  if (parse_header(source.path, bytes).packed_ns == 0)
    throw InputError(fmt::format("{} is damaged where it holds process {}", source.path, source.header.identity.pid));
  const auto copy = [&](uint64_t offset, std::span<char> into) {
    return slice(bytes, offset).copy(into.data(), into.size());
  };
  Trace trace(source.path, copy, bytes.size(),
              [](const wire::Header& packed) { return static_cast<Liveness>(std::min(packed.packed_liveness, 2U)); });
  trace.read_on_own_host = trace.header.packed_on_own_host != 0;
  return trace;
}

}  // namespace

Trace Source::read() const try {
  if (make) return make();
  const Descriptor file(open_input(path));
  if (pack_offset != 0) return read_packed(*this, file.get());
  static const wire::Identity here = [] {
    wire::Identity identity{};
    identify_machine(identity);
    return identity;
  }();
  const ReadAt read_at = [&](uint64_t offset, std::span<char> into) { return read_fully(file.get(), offset, into); };
  const auto length = static_cast<uint64_t>(lseek(file.get(), 0, SEEK_END));
  const auto liveness = [&](const wire::Header& current) { return writer_liveness(file.get(), current, here); };
  const bool made_here = field_text(header.identity.boot_id) == field_text(here.boot_id);
  if (auto copied = read_copied_trace(path, read_at, length, liveness, made_here)) return std::move(*copied);
  Trace trace(path, read_at, length, liveness);
  trace.read_on_own_host = field_text(trace.header.identity.boot_id) == field_text(here.boot_id);
  return trace;
} catch (const std::bad_alloc&) {
  throw InputError(fmt::format("there is not enough memory to read {}", path));
}

std::vector<int> Run::attempts() const {
  std::set<int> numbers;
  for (const Source& source : sources) numbers.insert(source.header.identity.attempt);
  return {numbers.begin(), numbers.end()};
}

Catalogue find_traces(const std::vector<std::string>& paths) {
  Finder finder;
  const SpooledTraces spooled;
  for (const std::string& path : paths) {
    if (std::error_code error; fs::exists(path, error) || !spooled.any_for(path)) finder.add_path(path);
  }
  spooled.merge_into(finder.sources, paths);
  if (finder.sources.empty()) {
    throw InputError(finder.problems.empty() ? fmt::format("there is no trace in {}", paths.front())
                                             : finder.problems.front());
  }
  remove_duplicates(finder.sources);
  DisjointSets sets = group_into_runs(finder.sources);
  std::map<size_t, Run> runs;
  for (size_t i = 0; i < finder.sources.size(); ++i) {
    const wire::Identity& identity = finder.sources[i].header.identity;
    Run& run = runs[sets.root(i)];
    if (run.sources.empty() || identity.run_started_ns < run.started_ns) {
      run.id = field_text(identity.run_id);
      run.started_ns = identity.run_started_ns;
    }
    run.sources.push_back(finder.sources[i]);
  }
  Catalogue catalogue{{}, std::move(finder.problems)};
  for (auto& [root, run] : runs) catalogue.runs.push_back(std::move(run));
  std::sort(catalogue.runs.begin(), catalogue.runs.end(),
            [](const Run& a, const Run& b) { return a.started_ns > b.started_ns; });
  return catalogue;
}

}  // namespace gputrace
