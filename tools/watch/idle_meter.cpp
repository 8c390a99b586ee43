#include "tools/watch/idle_meter.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "tools/attach/target.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

constexpr int64_t kLongestBurstNs = 250'000'000;
// After a longer gap, gputrace was probably suspended along with the job, by Ctrl-Z or a scheduler. That is no stall.
constexpr int64_t kLongestGapNs = 15'000'000'000;
// Reading or writing 1 MB a second is work too, however little CPU it takes.
constexpr int64_t kWorkPerByteNs = 50;

int64_t clock_tick_ns() { return 1'000'000'000 / sysconf(_SC_CLK_TCK); }

// The fields of a stat file that follow the name; the first is the state.
std::string_view fields_of(std::string_view stat) { return slice(stat, stat.rfind(')') + 2); }

// The first two times are its own, and the next two those of the children that it has waited for.
int64_t sum_of_times_ns(std::string_view fields, int count) {
  constexpr int kFieldsBeforeTimes = 11;
  for (int i = 0; i < kFieldsBeforeTimes; ++i) take_until(fields, ' ');
  int64_t total = 0;
  for (int i = 0; i < count; ++i) total += parse_integer<int64_t>(take_until(fields, ' ')).value_or(0);
  return total * clock_tick_ns();
}

int64_t bytes_moved(int pid) {
  const std::string counters = read_proc(pid, "io");
  return parse_integer<int64_t>(status_field(counters, "rchar")).value_or(0) +
         parse_integer<int64_t>(status_field(counters, "wchar")).value_or(0);
}

// Nothing for the process that copies a trace to a network file system, which is ours and not the job's.
int64_t work_so_far_ns(int pid) {
  const std::string stat = read_proc(pid, "stat");
  if (contains(stat, "(gputrace-copy)")) return 0;
  return sum_of_times_ns(fields_of(stat), 4) + bytes_moved(pid) * kWorkPerByteNs;
}

}  // namespace

std::optional<ThreadUsage> ThreadUsage::read(int pid, int thread) {
  const std::string stat = read_proc(pid, fmt::format("task/{}/stat", thread));
  if (stat.empty()) return std::nullopt;
  return ThreadUsage{sum_of_times_ns(fields_of(stat), 2), fields_of(stat).starts_with('R')};
}

// Whole processes less their excused threads, so that threads and children that came and went in between count too.
int64_t IdleMeter::work_since_last_time(const std::vector<ProcessId>& family, const Excused& excused) {
  const auto processes_before = std::exchange(process_work_ns_, {});
  const auto threads_before = std::exchange(excused_cpu_ns_, {});
  int64_t work_ns = 0;
  for (const ProcessId& member : family) {
    const int64_t so_far_ns = work_so_far_ns(member.pid);
    process_work_ns_[member] = so_far_ns;
    const auto before = processes_before.find(member);
    work_ns += std::max<int64_t>(so_far_ns - (before != processes_before.end() ? before->second : 0), 0);
    if (!excused.contains(member.pid)) continue;
    for (const int thread : excused.at(member.pid)) {
      const auto usage = ThreadUsage::read(member.pid, thread);
      if (!usage) continue;
      excused_cpu_ns_[thread] = usage->cpu_ns;
      if (threads_before.contains(thread)) work_ns -= usage->cpu_ns - threads_before.at(thread);
    }
  }
  return work_ns;
}

int64_t IdleMeter::measure(const std::vector<ProcessId>& family, const Excused& excused, int runnable_threads) {
  // Between two looks in quick succession, a busy thread may not have been given a single tick.
  const int64_t work_ns = work_since_last_time(family, excused) + runnable_threads * clock_tick_ns();
  const int64_t now = clock_ns(CLOCK_MONOTONIC);
  const int64_t before = std::exchange(measured_ns_, now);
  credit_ns_ = std::min(credit_ns_ + idle_allowance_ns(now - before) - work_ns, kLongestBurstNs);
  const bool was_watching = before != 0 && now - before < kLongestGapNs;
  if (!was_watching || credit_ns_ < 0) {
    credit_ns_ = 0;
    idle_since_ns_ = now;
  }
  return now - idle_since_ns_;
}

}  // namespace gputrace
