#include "tools/watch/cpu_shortage.hpp"

#include <fmt/core.h>

#include "tools/attach/target.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

// Version 2 counts microseconds, and version 1 nanoseconds.
std::optional<int64_t> throttled_ns_in(const std::string& folder) {
  char buffer[1024];
  for (std::string_view lines = read_small_file((folder + "/cpu.stat").c_str(), buffer); !lines.empty();) {
    std::string_view line = take_until(lines, '\n');
    const std::string_view key = take_until(line, ' ');
    if (key == "throttled_usec" || key == "throttled_time")
      return parse_integer<int64_t>(line).value_or(0) * (key == "throttled_usec" ? 1000 : 1);
  }
  return std::nullopt;
}

// The quota may be any ancestor's. In a container, only the end of the path may exist, as the root.
int64_t throttled_ns(int pid) {
  int64_t most = 0;
  const std::string cgroups = read_proc(pid, "cgroup");
  for (std::string_view lines = cgroups; !lines.empty();) {
    std::string_view path = take_until(lines, '\n');
    take_until(path, ':');
    const std::string_view names = take_until(path, ':');
    if (!names.empty() && !contains(fmt::format(",{},", names), ",cpu,")) continue;
    for (;; path = slice(path, 0, path.rfind('/'))) {
      const std::string folder = fmt::format("/sys/fs/cgroup{}{}", names.empty() ? "" : "/cpu", path);
      most = std::max(most, throttled_ns_in(folder).value_or(0));
      if (!contains(path, "/")) break;
    }
  }
  return most;
}

}  // namespace

wire::CpuShortage read_cpu_shortage(int pid, int thread) {
  const std::string counters = read_proc(pid, fmt::format("task/{}/schedstat", thread));
  std::string_view rest = counters;
  take_until(rest, ' ');
  return {{}, clock_ns(CLOCK_MONOTONIC), parse_integer<int64_t>(take_until(rest, ' ')).value_or(0), throttled_ns(pid)};
}

}  // namespace gputrace
