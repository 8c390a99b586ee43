#include "tools/report/snapshots.hpp"

#include <algorithm>

#include "analyzers/knowledge/knowledge.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostStacks = 12, kMostNativeFrames = 6, kMostPythonFrames = 12;

// A thread that spins is at another instruction each time, so Python frames decide where there are any.
std::string likeness_of(const Process& process, const Sighting::Thread& thread) {
  std::string key = thread.is_main ? "main" : "other";
  for (const Frame& frame : process.stacks.python(thread.site.python))
    key += fmt::format("|{}:{}", frame.file, frame.line);
  // Ranks on one Python line are still apart if only some of them are inside CUDA or NCCL.
  if (thread.site.python != 0) return key + (thread.meanings.has(Meaning::kInGpuLibrary) ? "|in a GPU library" : "");
  for (const auto& [library, address] : process.stacks.native(thread.site.native))
    key += fmt::format("|{}+{}", library != nullptr ? base_name(library->path) : "", address);
  return key;
}

std::string stack_text(const FoldedStack& stack, bool complete) {
  std::string text = printable(fmt::format(
                         "{}, {}:", names_of(stack.processes),
                         stack.is_main ? "main thread"
                                       : fmt::format("{} ({})", counted(stack.threads, "thread"), stack.thread_name))) +
                     '\n';
  const bool has_python = !stack.frames.empty() && stack.frames.back().is_python;
  size_t native = 0, python = 0;
  for (const Frame& frame : stack.frames) {
    const size_t number = frame.is_python ? python++ : native++;
    const size_t most = frame.is_python || !has_python ? kMostPythonFrames : kMostNativeFrames;
    if (!complete && number == most) text += "    ...\n";
    if (!complete && number >= most) continue;
    const std::string place =
        frame.file.empty() ? std::string(base_name(frame.library)) : short_location(*stack.processes.front(), frame);
    text += fmt::format("    {}  {}\n", printable(first_line(frame.function, 80)), printable(place));
  }
  return text;
}

// One line for each different description, with the processes that it fits.
template <class Describe>
std::string folded_lines(const Job& job, std::string_view title, Describe describe) {
  std::map<std::string, Processes> groups;
  for (const auto& process : job.processes) {
    if (process->provenance.shows_calls || !process->sighting) continue;
    if (const std::vector<std::string> parts = describe(*process); !parts.empty())
      groups[join(parts, ", ", 64)].push_back(process.get());
  }
  std::string text;
  size_t shown = 0;
  for (const auto& [description, processes] : groups) {
    if (++shown > kMostStacks) return text + fmt::format("{}: --format json has the others\n", title);
    text += printable(fmt::format("{} of {}: {}", title, names_of(processes), description)) + '\n';
  }
  return text;
}

std::vector<std::string> held_gpus(const Process& process) {
  std::vector<std::string> parts;
  for (const Sighting::HeldGpu& gpu : process.sighting->gpus)
    parts.push_back(fmt::format("nvidia-smi {} ({})", gpu.smi_index, byte_size(gpu.bytes)));
  return parts;
}

std::vector<std::string> gpu_settings(const Process& process) {
  std::vector<std::string> parts;
  for (const auto& [name, value] : process.variables) {
    if (contains(name, "CUDA") || contains(name, "NCCL")) parts.push_back(fmt::format("{}={}", name, value));
  }
  return parts;
}

}  // namespace

std::vector<FoldedStack> fold_stacks(const Report& report, bool every_thread) {
  std::vector<FoldedStack> stacks;
  std::map<std::string, size_t> index_of;
  for (const auto& process : report.job->processes) {
    if (!process->sighting || !process->sighting->by_attach) continue;
    for (const Sighting::Thread& thread : process->sighting->threads) {
      if (!every_thread && !thread.is_main && thread.site.python == 0) continue;
      const auto [known, is_new] = index_of.emplace(likeness_of(*process, thread), stacks.size());
      if (is_new) {
        stacks.push_back({{}, 0, thread.name, thread.is_main, report.locator.stack(*process, thread.site, true)});
      }
      FoldedStack& stack = stacks[known->second];
      ++stack.threads;
      if (stack.processes.empty() || stack.processes.back() != process.get()) stack.processes.push_back(process.get());
    }
  }
  // The rarest first: the odd one out is usually the one to look at.
  std::stable_sort(stacks.begin(), stacks.end(), [](const FoldedStack& a, const FoldedStack& b) {
    return std::pair(!a.is_main, a.processes.size()) < std::pair(!b.is_main, b.processes.size());
  });
  return stacks;
}

std::vector<std::string> gpu_libraries(const Process& process) {
  std::vector<std::string> paths;
  for (const auto& [id, library] : process.stacks.libraries) {
    if (is_gpu_library(library.path)) paths.emplace_back(library.path);
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::string snapshots_text(const Report& report) {
  const bool complete = report.options.full_stacks;
  const std::vector<FoldedStack> stacks = fold_stacks(report, complete);
  const size_t shown = complete ? stacks.size() : std::min(stacks.size(), kMostStacks);
  std::string text = folded_lines(*report.job, "GPUs", held_gpus) +
                     folded_lines(*report.job, "libraries", gpu_libraries) +
                     folded_lines(*report.job, "settings", gpu_settings);
  if (!text.empty()) text += '\n';
  for (size_t i = 0; i < shown; ++i) text += stack_text(stacks[i], complete) + '\n';
  if (shown < stacks.size())
    text += fmt::format("{} not shown; --stack shows all\n", counted(stacks.size() - shown, "more stack"));
  return text;
}

}  // namespace gputrace
