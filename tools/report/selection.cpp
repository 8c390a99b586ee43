#include "tools/report/selection.hpp"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>

#include "analyzers/describe/words.hpp"
#include "tools/report/terminal.hpp"
#include "tracer/reader/pack.hpp"

namespace gputrace {

Catalogue catalogue_of(const Choice& choice) {
  return find_traces(choice.paths.empty() ? std::vector<std::string>{"trace.bin"} : choice.paths);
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

  Selection selection{
      run->id, run->started_ns, 0, run->attempts(), {}, std::move(run->sources), std::move(catalogue.unreadable)};
  selection.attempt = choice.attempt.value_or(selection.attempts.back());
  if (std::find(selection.attempts.begin(), selection.attempts.end(), selection.attempt) == selection.attempts.end()) {
    throw InputError(
        fmt::format("run {} has no attempt {}, only {}", selection.run, selection.attempt, ranges(selection.attempts)));
  }
  for (const Source& source : selection.all_sources) {
    // The launcher lives through all attempts, and has no number of its own.
    const bool is_launcher = source.header.identity.rank < 0 && (source.header.flags & wire::kUsedGpu) == 0;
    if (source.header.identity.attempt == selection.attempt || is_launcher) selection.sources.push_back(source);
  }
  return selection;
}

std::vector<std::string> read_each(const std::vector<Source>& sources, const std::function<void(size_t, Trace)>& use) {
  std::map<size_t, std::string> problems;
  std::exception_ptr failure;
  std::mutex mutex;
  std::atomic<size_t> next = 0;
  ProgressLine progress("reading trace", sources.size());
  const auto work = [&] {
    for (size_t index = 0; (index = next++) < sources.size();) {
      std::string problem;
      try {
        use(index, sources[index].read());
      } catch (const InputError& error) {
        problem = error.what();
      } catch (const std::bad_alloc&) {
        problem = fmt::format("there is not enough memory to read {}", sources[index].path);
      } catch (...) {
        // It would end the program if it left a helper thread.
        const std::lock_guard lock(mutex);
        failure = std::current_exception();
      }
      const std::lock_guard lock(mutex);
      if (!problem.empty()) problems[index] = problem;
      progress.show(index + 1);
    }
  };
  {
    std::vector<std::jthread> helpers;
    try {
      for (size_t i = 1; i < std::min<size_t>({std::thread::hardware_concurrency(), sources.size(), 8}); ++i)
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
