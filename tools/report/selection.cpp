#include "tools/report/selection.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "analyzers/describe/words.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/reader/pack.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace {
namespace {

void choose_attempt(Selection& selection, int attempt) {
  if (std::ranges::count(selection.attempts, attempt) == 0) {
    throw InputError(
        fmt::format("run {} has no attempt {}, only {}", selection.run, attempt, ranges(selection.attempts)));
  }
  selection.attempt = attempt;
  selection.sources.clear();
  for (const Source& source : selection.all_sources) {
    if (source.attempts.holds(attempt)) selection.sources.push_back(source);
  }
}

bool has_trace_in(const Run& run, const std::string& folder) {
  const std::string prefix = folder.ends_with('/') ? folder : folder + '/';
  return std::ranges::any_of(run.sources, [&](const Source& source) { return source.path.starts_with(prefix); });
}

// Lists the other runs that the user's paths point to. A named file points to its run, and a folder to its newest run,
// unless it holds part of the chosen one.
std::vector<std::string> runs_left_out(const Choice& choice, const std::vector<Run>& runs, const Run& chosen) {
  std::vector<std::string> folders = choice.paths;
  std::erase_if(folders, [&](const std::string& path) { return runs.size() == 1 || has_trace_in(chosen, path); });
  std::vector<std::string> ids;
  for (const Run& run : runs) {
    if (&run == &chosen) continue;
    const bool is_newest_in_folder =
        std::erase_if(folders, [&](const std::string& path) { return has_trace_in(run, path); }) != 0;
    if (is_newest_in_folder || std::ranges::any_of(run.sources, &Source::named)) ids.push_back(run.id);
  }
  return ids;
}

// Whether the run only asked if there is a GPU, and then ended.
bool is_probe(const Run& run) {
  return std::ranges::all_of(run.sources, [](const Source& source) {
    return (source.header.flags & wire::kOnlyProbed) != 0 && wire::ended_well(source.header);
  });
}

bool ended_well(const Run& run) {
  return std::ranges::all_of(run.sources, [](const Source& source) { return wire::ended_well(source.header); });
}

// Such a probe may be a job that went on without its GPU.
bool got_an_error(const Run& probe) {
  bool failed = false;
  for (const Source& source : probe.sources) {
    try {
      const Trace trace = source.read();
      failed |= std::ranges::any_of(trace.calls, &Event::failed);
    } catch (const InputError&) {
      return true;
    }
  }
  return failed;
}

// The newest run always has the main name, so giving that name does not single a run out.
bool was_singled_out(const Run& run) {
  return std::ranges::any_of(run.sources, [](const Source& source) {
    return source.pack_offset != 0 || (source.named && std::ranges::count(base_name(source.path), '.') != 1);
  });
}

}  // namespace

std::filesystem::path trace_folder() {
  // The working folder stays ".", as the user would write it.
  const std::string pattern(output_pattern(".").view());
  const std::string_view output = pattern.starts_with("./") ? slice(pattern, 2) : std::string_view(pattern);
  const std::filesystem::path fixed(slice(output, 0, output.find('%')));
  std::error_code error;
  // Asked only in doubt, since its file system may have stalled.
  const bool is_folder =
      !contains(output, "%") && !output.ends_with('/') && std::filesystem::is_directory(fixed, error);
  const std::filesystem::path folder = is_folder ? fixed : fixed.parent_path();
  return folder.empty() ? "." : folder;
}

Catalogue catalogue_of(const Choice& choice) {
  if (!choice.paths.empty()) return find_traces(choice.paths);
  std::error_code error;
  const bool is_elsewhere = !setting("GPUTRACE_OUTPUT").empty() && !std::filesystem::exists("trace.bin", error);
  return find_traces({is_elsewhere && trace_folder() != "." ? trace_folder().native() : "trace.bin"});
}

Selection select(const Choice& choice) {
  Catalogue catalogue = catalogue_of(choice);
  const auto is_wanted = [&](const Source& source) {
    return choice.run.empty() ? source.named : field_text(source.header.identity.run_id) == choice.run;
  };
  auto run = std::find_if(catalogue.runs.begin(), catalogue.runs.end(), [&](const Run& candidate) {
    return std::any_of(candidate.sources.begin(), candidate.sources.end(), is_wanted);
  });
  if (run == catalogue.runs.end() && !choice.run.empty())
    throw InputError(fmt::format("there is no run {}; --list shows those that are here", choice.run));
  if (run == catalogue.runs.end()) run = catalogue.runs.begin();

  std::string probe;
  if (choice.run.empty() && is_probe(*run) && !was_singled_out(*run)) {
    const auto job = std::find_if_not(run, catalogue.runs.end(), is_probe);
    if (job != catalogue.runs.end() && !(ended_well(*job) && got_an_error(*run))) probe = std::exchange(run, job)->id;
  }

  Selection selection{.run = run->id, .started_ns = run->started_ns, .attempts = run->attempts()};
  if (choice.run.empty()) selection.other_runs = runs_left_out(choice, catalogue.runs, *run);
  std::erase(selection.other_runs, probe);
  selection.newer_probe = probe;
  selection.all_sources = std::move(run->sources);
  selection.unreadable = std::move(catalogue.unreadable);
  choose_attempt(selection, choice.attempt.value_or(selection.attempts.back()));
  return selection;
}

Selection selection_of(const Run& run, int attempt) {
  Selection selection{
      .run = run.id, .started_ns = run.started_ns, .attempts = run.attempts(), .all_sources = run.sources};
  choose_attempt(selection, attempt);
  return selection;
}

Selection with_attempt(const Selection& selection, int attempt) {
  Selection other = selection;
  other.logs.clear();
  other.dumps.clear();
  choose_attempt(other, attempt);
  return other;
}

std::vector<std::string> read_in_parallel(std::string_view activity, const std::vector<std::string>& paths,
                                          const std::function<void(size_t)>& read) {
  std::map<size_t, std::string> problems;
  std::exception_ptr failure;
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  // Work that is itself one of many gets no threads or progress line of its own.
  static thread_local bool is_at_work = false;
  const bool is_nested = is_at_work;
  ProgressLine progress(activity, paths.size());
  const auto work = [&] {
    is_at_work = true;
    for (size_t index = 0; (index = next++) < paths.size();) {
      std::string problem;
      try {
        read(index);
      } catch (const InputError& error) {
        problem = error.what();
      } catch (const std::bad_alloc&) {
        problem = fmt::format("there is not enough memory to read {}", paths[index]);
      } catch (...) {
        // It would end the program if it left a helper thread.
        const std::lock_guard lock(mutex);
        failure = std::current_exception();
      }
      const std::lock_guard lock(mutex);
      if (!problem.empty()) problems[index] = problem;
      if (!is_nested) progress.show(index + 1);
    }
    is_at_work = is_nested;
  };
  {
    std::vector<std::jthread> helpers;
    try {
      for (size_t i = 1; !is_nested && i < std::min<size_t>({std::thread::hardware_concurrency(), paths.size(), 8});
           ++i)
        helpers.emplace_back(work);
    } catch (const std::system_error&) {
      // A limit on processes or memory leaves the work to fewer threads.
    }
    work();
  }
  if (failure) std::rethrow_exception(failure);
  std::vector<std::string> in_order;
  in_order.reserve(problems.size());
  for (auto& [index, problem] : problems) in_order.push_back(std::move(problem));
  return in_order;
}

void refuse_to_overwrite_trace(const std::string& path, bool may_replace_pack) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  char start[sizeof wire::kMagic]{};
  if (!file || pread(file.get(), start, sizeof start, 0) <= 0) return;
  if (memcmp(start, wire::kMagic, sizeof start) == 0)
    throw InputError(fmt::format("{} is a trace; choose another name for the output", path));
  if (!may_replace_pack && std::string_view(start, sizeof start) == kPackMagic)
    throw InputError(fmt::format("{} is a pack; choose another name for the output", path));
}

}  // namespace gputrace
