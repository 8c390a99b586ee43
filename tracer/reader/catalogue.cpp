#include "tracer/reader/catalogue.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <set>

#include "tracer/copy/copied_trace.hpp"
#include "tracer/copy/spooled_traces.hpp"
#include "tracer/reader/gzip.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/reader/pack.hpp"
#include "tracer/reader/run_grouping.hpp"

namespace gputrace {
namespace {

namespace fs = std::filesystem;

constexpr int kNearDepth = 2, kFarDepth = 8;

int open_input(const std::string& path) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file >= 0) return file;
  throw InputError(fmt::format("cannot read {}: {}{}", path, strerror(errno),
                               errno == EACCES ? "; its owner can share later traces with GPUTRACE_MODE=0644" : ""));
}

int open_trace(const std::string& path) {
  const int file = open_input(path);
  if (!is_gzipped(file)) return file;
  const Descriptor gzipped(file);
  return gunzip(path, file, limits::kUnpackedTrace);
}

size_t read_fully(int file, uint64_t offset, std::span<char> into) {
  size_t done = 0;
  for (ssize_t got = 0; done < into.size() &&
                        (got = pread(file, &into[done], into.size() - done, static_cast<off_t>(offset + done))) > 0;)
    done += got;
  // Readers of a live trace rely on the order of their reads, and on Arm a system call does not keep it.
  std::atomic_thread_fence(std::memory_order_acquire);
  return done;
}

Liveness liveness_when_packed(const wire::Header& header) {
  return static_cast<Liveness>(std::min(header.packed_liveness, 2U));
}

Trace read_packed(const Source& source, int file, Tail tail) {
  const std::string bytes = unpack(source, file, tail);
  // Or it would pass for a trace that was made here, which is trusted more.
  if (parse_header(source.path, bytes).packed_ns == 0)
    throw InputError(fmt::format("{} is damaged where it holds process {}", source.path, source.header.identity.pid));
  const auto copy = [&](uint64_t offset, std::span<char> into) {
    return slice(bytes, offset).copy(into.data(), into.size());
  };
  Trace trace(source.path, copy, bytes.size(), liveness_when_packed);
  trace.read_on_own_host = trace.header.packed_on_own_host != 0;
  return trace;
}

class Finder {
 public:
  explicit Finder(Search search) : search_(search), deepest_(search == Search::kNearest ? kNearDepth : kFarDepth) {}

  void add_path(const std::string& path) {
    std::error_code error;
    const fs::file_status status = fs::status(path, error);
    if (status.type() == fs::file_type::not_found) {
      // gzip replaces the file, whose name is the default of every command.
      if (fs::is_regular_file(path + ".gz", error)) return add_path(path + ".gz");
      throw InputError(fmt::format(
          "there is no {}. A trace appears once a job that runs under `gputrace run` or "
          "LD_PRELOAD=libgputrace.so calls CUDA; it goes to the job's working folder, or to GPUTRACE_OUTPUT",
          path));
    }
    if (fs::is_directory(status)) return add_folder(path, deepest_, "");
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
    const std::string_view start = read_content_start(file.get(), buffer);
    if (start.starts_with(kPackMagic) && is_gzipped(file.get())) {
      add_gzipped_pack(path, file.get());
    } else if (start.starts_with(kPackMagic)) {
      for (Source& source : list_pack(path, file.get(), problems)) sources.push_back(std::move(source));
    } else if (path.ends_with(".pack") && kPackMagic.starts_with(start)) {
      throw InputError(fmt::format("{} is empty or cut off, as when the disk was full", path));
    } else if (must_be_trace && start.size() < sizeof buffer && is_gzipped(file.get())) {
      throw InputError(fmt::format("{} is a gzip file that is cut off, is damaged or holds no trace", path));
    } else if (must_be_trace || start.starts_with(std::string_view(wire::kMagic, sizeof wire::kMagic))) {
      sources.push_back({path, parse_header(path, start)});
    }
  }

  // Its processes are read one by one, so it is unpacked once and kept.
  void add_gzipped_pack(const std::string& path, int file) {
    const auto pack = std::make_shared<Descriptor>(gunzip(path, file, room_for_packs_));
    for (const Source& packed : list_pack(path, pack->get(), problems)) {
      sources.push_back(packed);
      sources.back().make = [pack, packed](Tail tail) { return read_packed(packed, pack->get(), tail); };
    }
    room_for_packs_ -= lseek(pack->get(), 0, SEEK_END);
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
      const bool may_enter = search_ == Search::kNearest || !entry->is_symlink(ignored);
      if (entry->is_directory(ignored) && may_enter) subfolders.push_back(folder / name);
      if (!entry->is_regular_file(ignored)) continue;
      const bool named_like_trace =
          name.starts_with(stem.empty() ? "trace." : stem) && (name.ends_with(".bin") || name.ends_with(".bin.gz"));
      try {
        add_file(folder / name, named_like_trace);
      } catch (const InputError& problem) {
        if (named_like_trace || access((folder / name).c_str(), R_OK) == 0) problems.emplace_back(problem.what());
      }
    }
    if (error && (depth_left == deepest_ || search_ == Search::kEverywhere))
      problems.push_back(fmt::format("cannot list {}: {}", folder.string(), error.message()));
    // A folder per host or per rank is common; a project's whole tree is not to be searched.
    if ((sources.size() != before && search_ == Search::kNearest) || depth_left == 0) return;
    for (const fs::path& subfolder : subfolders) add_folder(subfolder, depth_left - 1, stem);
  }

  Search search_;
  int deepest_;
  std::set<std::pair<fs::path, int>> visited_;
  uint64_t room_for_packs_ = limits::kUnpackedTrace;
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

const wire::Identity& this_machine() {
  static const wire::Identity here = [] {
    wire::Identity identity{};
    identify_machine(identity);
    return identity;
  }();
  return here;
}

}  // namespace

Trace Source::read(Tail tail) const try {
  if (make) return make(tail);
  if (pack_offset != 0) return read_packed(*this, Descriptor(open_input(path)).get(), tail);
  const Descriptor file(open_trace(path));
  const wire::Identity& here = this_machine();
  const ReadAt read_at = [&](uint64_t offset, std::span<char> into) { return read_fully(file.get(), offset, into); };
  const auto length = static_cast<uint64_t>(lseek(file.get(), 0, SEEK_END));
  const auto liveness = [&](const wire::Header& current) { return writer_liveness(file.get(), current, here); };
  const bool made_here = field_text(header.identity.boot_id) == field_text(here.boot_id);
  if (auto copied = read_copied_trace(path, read_at, length, liveness, made_here, tail)) return std::move(*copied);
  Trace trace(path, read_at, length, liveness, tail);
  trace.read_on_own_host = field_text(trace.header.identity.boot_id) == field_text(here.boot_id);
  return trace;
} catch (const std::bad_alloc&) {
  throw InputError(fmt::format("there is not enough memory to read {}", path));
}

Trace Source::read_definitions() const try {
  if (make || pack_offset != 0) return read({0, 0});
  const Descriptor file(open_trace(path));
  wire::Header without_events = header;
  without_events.allocation_slots_used = 0;
  for (wire::Ring& ring : without_events.rings) ring.tickets = 0;
  const std::string_view start(reinterpret_cast<const char*>(&without_events), sizeof without_events);
  const ReadAt read_at = [&](uint64_t offset, std::span<char> into) {
    return offset == 0 ? start.copy(into.data(), into.size()) : read_fully(file.get(), offset, into);
  };
  return {path, read_at, static_cast<uint64_t>(lseek(file.get(), 0, SEEK_END)),
          [](const wire::Header&) { return Liveness::kUnknown; }};
} catch (const std::bad_alloc&) {
  throw InputError(fmt::format("there is not enough memory to read {}", path));
}

Liveness Source::liveness() const {
  if (header.ending != wire::Ending::kNone) return Liveness::kEnded;
  if (pack_offset != 0) return liveness_when_packed(header);
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  return writer_liveness(file.get(), header, this_machine());
}

std::vector<int> Run::attempts() const {
  std::set<int> numbers;
  for (const Source& source : sources) numbers.insert({source.attempts.first, source.attempts.last});
  return {numbers.begin(), numbers.end()};
}

Catalogue find_traces(const std::vector<std::string>& paths, Search search) {
  Finder finder(search);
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
  Catalogue catalogue{group_into_runs(std::move(finder.sources)), std::move(finder.problems)};
  std::sort(catalogue.runs.begin(), catalogue.runs.end(),
            [](const Run& a, const Run& b) { return a.started_ns > b.started_ns; });
  return catalogue;
}

}  // namespace gputrace
