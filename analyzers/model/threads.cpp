#include "analyzers/model/threads.hpp"

#include <algorithm>

namespace gputrace {
namespace {

bool is_inside_gpu_library(const Trace& trace, const ThreadStack& thread) {
  const auto frames = native_frames(trace, thread.site.native);
  return std::any_of(frames.begin(), frames.end(), [&](const wire::NativeFrame& frame) {
    return is_gpu_library(library_path(trace, frame.library));
  });
}

bool is_waiting(const Trace& trace, const ThreadStack& thread, bool autograd_waits) {
  if (is_inside_gpu_library(trace, thread)) return true;
  const auto innermost = trace.find<wire::PythonFrame>(thread.site.python);
  const std::string_view file = innermost ? trace.text(innermost->file) : "";
  if (file.ends_with("torch/distributed/distributed_c10d.py")) return true;
  // backward() leaves its calls to the autograd threads.
  return autograd_waits && contains(file, "torch/autograd/");
}

}  // namespace

bool is_gpu_library(std::string_view path) {
  const std::string_view name = base_name(path);
  return name.starts_with("libcuda.so") || name.starts_with("libcudart") || name.starts_with("libnccl");
}

bool is_snapshot_only(const Trace& trace) {
  const auto snapshots = trace.all<wire::Snapshot>();
  return !snapshots.empty() && snapshots.front().traced == 0;
}

bool started_late(const Trace& trace) { return !trace.all<wire::LateStart>().empty(); }

std::optional<ThreadStack> main_thread(const Trace& trace) {
  for (const ThreadStack& thread : trace.all<wire::ThreadStack>()) {
    if (thread.is_main != 0 && (thread.site.native != 0 || thread.site.python != 0)) return thread;
  }
  return std::nullopt;
}

std::optional<ThreadStack> waiting_thread(const Trace& trace) {
  const std::vector<ThreadStack> threads = trace.all<wire::ThreadStack>();
  const bool autograd_waits = std::any_of(threads.begin(), threads.end(), [&](const ThreadStack& thread) {
    return thread.tail.starts_with("pt_autograd") && is_inside_gpu_library(trace, thread);
  });
  std::optional<ThreadStack> longest;
  for (const ThreadStack& thread : threads) {
    // The driver's and NCCL's own threads are always inside them.
    const bool is_programs = thread.is_main != 0 || thread.site.python != 0;
    if (is_programs && (!longest || thread.still_ns > longest->still_ns) && is_waiting(trace, thread, autograd_waits))
      longest = thread;
  }
  return longest;
}

}  // namespace gputrace
