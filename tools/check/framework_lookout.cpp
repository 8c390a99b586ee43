#include "tools/check/framework_lookout.hpp"

#include <fmt/core.h>

#include <condition_variable>
#include <fstream>

#include "tools/check/frameworks.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {

using namespace std::chrono_literals;

FrameworkLookout::FrameworkLookout(int pid)
    : thread_([this, pid](const std::stop_token& stop) {
        std::mutex mutex;
        std::unique_lock lock(mutex);
        std::condition_variable_any stopped;
        const auto start = std::chrono::steady_clock::now();
        for (auto age = 0ns; age < 2min && !stop.stop_requested() && look_at(pid, 0);) {
          stopped.wait_for(lock, stop, age < 10s ? 100ms : 500ms, [] { return false; });
          age = std::chrono::steady_clock::now() - start;
        }
      }) {}

std::optional<CpuOnlyBuild> FrameworkLookout::finish() {
  thread_.request_stop();
  thread_.join();
  return found_;
}

bool FrameworkLookout::look_at(int pid, int depth) {
  constexpr int kDeepest = 8;
  std::ifstream maps(fmt::format("/proc/{}/maps", pid));
  std::optional<CpuOnlyBuild> build;
  for (std::string line; std::getline(maps, line);) {
    const std::string_view path = slice(line, line.find('/'));
    if (base_name(path).starts_with("libcuda.so") || base_name(path).starts_with("libtorch_cuda")) {
      found_.reset();
      return false;
    }
    saw_ray_ |= path.ends_with("/ray/_raylet.so");
    if (!found_ && !build && marks_framework(path)) build = cpu_only_build_of(path, disk());
  }
  if (build) found_ = build;
  std::ifstream children(fmt::format("/proc/{0}/task/{0}/children", pid));
  for (int child = 0; depth < kDeepest && children >> child;) {
    if (!look_at(child, depth + 1)) return false;
  }
  return !found_;
}

}  // namespace gputrace
