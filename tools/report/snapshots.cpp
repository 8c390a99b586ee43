#include "tools/report/snapshots.hpp"

#include <algorithm>

#include "analyzers/model/threads.hpp"
#include "tools/report/terminal.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostStacks = 12, kMostNativeFrames = 6, kMostPythonFrames = 12;

// A thread that spins is at another instruction each time, so Python frames decide where there are any.
std::string likeness_of(const Trace& trace, const ThreadStack& thread) {
  std::string key = thread.is_main != 0 ? "main" : "other";
  for (const Frame& frame : python_frames(trace, thread.site.python))
    key += fmt::format("|{}:{}", frame.file, frame.line);
  if (thread.site.python != 0) return key;
  for (const auto& frame : native_frames(trace, thread.site.native))
    key += fmt::format("|{}+{}", base_name(library_path(trace, frame.library)), frame.address);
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
    if (!is_snapshot_only(process->trace)) continue;
    if (const std::vector<std::string> parts = describe(process->trace); !parts.empty())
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

std::vector<std::string> held_gpus(const Trace& trace) {
  std::vector<std::string> parts;
  for (const auto& gpu : trace.all<wire::HeldGpu>())
    parts.push_back(fmt::format("nvidia-smi {} ({})", gpu.smi_index, byte_size(gpu.bytes)));
  return parts;
}

std::vector<std::string> gpu_settings(const Trace& trace) {
  std::vector<std::string> parts;
  for (const auto& entry : trace.all<wire::Variable>()) {
    if (contains(entry.tail, "CUDA") || contains(entry.tail, "NCCL")) parts.emplace_back(entry.tail);
  }
  return parts;
}

}  // namespace

std::vector<FoldedStack> fold_stacks(const Report& report, bool every_thread) {
  std::vector<FoldedStack> stacks;
  std::map<std::string, size_t> index_of;
  for (const auto& process : report.job->processes) {
    for (const ThreadStack& thread : process->trace.all<wire::ThreadStack>()) {
      if (!every_thread && thread.is_main == 0 && thread.site.python == 0) continue;
      const auto [known, is_new] = index_of.emplace(likeness_of(process->trace, thread), stacks.size());
      if (is_new) {
        stacks.push_back(
            {{}, 0, std::string(thread.tail), thread.is_main != 0, report.locator.stack(*process, thread.site, true)});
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

std::vector<std::string> gpu_libraries(const Trace& trace) {
  std::vector<std::string> paths;
  for (const auto& library : trace.all<wire::Library>()) {
    if (is_gpu_library(library.tail)) paths.emplace_back(library.tail);
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

void add_snapshot_gaps(const Job& job, std::vector<Gap>& gaps) {
  Processes untraced, late;
  for (const auto& process : job.processes) {
    const bool is_untraced = is_snapshot_only(process->trace);
    if (started_late(process->trace)) late.push_back(process.get());
    if (is_untraced) untraced.push_back(process.get());
    const auto snapshots = process->trace.all<wire::Snapshot>();
    if (!snapshots.empty() && !snapshots.front().tail.empty()) {
      gaps.push_back({"no-stacks", ranks_of({process.get()}), std::string(snapshots.front().tail),
                      is_untraced && !main_thread(process->trace)});
    }
  }
  if (!late.empty()) {
    gaps.push_back({"late-start", ranks_of(late),
                    fmt::format("{}: recorded only during injection, and only calls to imported functions; earlier "
                                "allocations, modules, communicators and exceptions are unknown, so only "
                                "gpu-fault, device-assert, network-error and missing-rank were checked",
                                names_of(late))});
  }
  if (untraced.empty()) return;
  gaps.push_back({"untraced", ranks_of(untraced),
                  fmt::format("{}: no call was recorded, so only stacks were judged; `gputrace run` records calls",
                              names_of(untraced))});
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
