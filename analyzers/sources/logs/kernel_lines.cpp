// The kernel's log, as dmesg, journalctl and syslog write it.
#include <fmt/core.h>

#include "analyzers/sources/logs/heard_line.hpp"
#include "analyzers/sources/logs/stamps.hpp"
#include "tracer/inspect/kernel_log.hpp"

namespace gputrace {
namespace {

constexpr size_t kMostEvents = 4096, kLongestProcessName = 64;

// "Jan  2 03:04:05 node1 kernel: ", or else what pdsh put in front.
std::string host_in(const HeardLine& line) {
  const std::string_view head = slice(line.whole, 0, line.whole.find(" kernel: "));
  const std::string_view word = slice(head, head.rfind(' ') + 1, kLongestProcessName);
  if (head.size() != line.whole.size() && !contains(word, ":") && !contains(word, "]")) return std::string(word);
  return contains(line.parts.origin.label, "/") ? "" : std::string(line.parts.origin.label);
}

void add_event(const HeardLine& line, KernelEvent event, std::string_view program) {
  const std::optional<Stamp> stamp = find_stamp(line.whole, line.file.written_ns);
  event.time_ns = stamp ? stamp->time_ns : 0;
  LoggedKernelEvent logged{line.said(), event, host_in(line), std::string(slice(program, 0, kLongestProcessName))};
  // One fault can fill thousands of lines.
  std::deque<LoggedKernelEvent>& events = line.logs.kernel_events;
  for (auto earlier = events.rbegin(); earlier != events.rend() && earlier - events.rbegin() < 16; ++earlier) {
    const KernelEvent& other = earlier->event;
    const bool is_same = earlier->at.file == &line.file && earlier->host == logged.host && other.kind == event.kind &&
                         other.code == event.code && other.pid == event.pid && other.recovery == event.recovery &&
                         other.gravity == event.gravity && field_text(other.pci_bus_id) == field_text(event.pci_bus_id);
    if (!is_same || event.time_ns - other.time_ns > 10 * kSecond) continue;
    // Of the lines of an Xid 13, the "Warp Exception" line says what happened.
    if (contains(logged.at.text, "Warp Exception") && !contains(earlier->at.text, "Warp Exception"))
      earlier->at = logged.at;
    return;
  }
  const size_t bytes = logged.at.text.size();
  keep_latest(line.logs, events, std::move(logged), kMostEvents, bytes);
}

// Builds the event from the kernel's own wording, so that parse_kernel_message can be reused.
KernelEvent gone_at(std::string_view address) {
  return parse_kernel_message(fmt::format("NVRM: GPU at {} has fallen off the bus", address)).value_or(KernelEvent{});
}

}  // namespace

bool read_kernel_line(const HeardLine& line, const Match& match) {
  switch (match.kind) {
    case LogLine::kKernelMessage: {
      std::optional<KernelEvent> event = parse_kernel_message(line.whole);
      // The line of the earlier Xid may have scrolled away. That Xid ended this process's work, so it was fatal.
      if (const auto cause = find_wording("caused by previous Xid {#code}", line.whole); cause && event)
        std::tie(event->code, event->gravity) = std::pair(cause->small_number("code"), KernelEvent::Gravity::kFatal);
      // Job scripts also print that they killed a process, so look for the OOM killer's own words.
      const bool is_kernels = contains(line.whole, "ut of memory") || contains(line.whole, "total-vm");
      if (!event || (event->kind == KernelEvent::Kind::kMemoryKill && !is_kernels)) return false;
      add_event(line, *event, match.text("name"));
      return true;
    }
    case LogLine::kGpuUuid:
      line.logs.keep(256);
      line.logs.gpu_uuids[{&line.file, gone_at(match.text("address")).pci_bus_id}] =
          fmt::format("GPU-{}", slice(match.text("uuid"), 0, 36));
      return true;
    case LogLine::kGpuNamed:
      line.file.named_gpu = slice(match.text("address"), 0, kLongestProcessName);
      return true;
    case LogLine::kGpuGone:
      add_event(line, gone_at(line.file.named_gpu), "");
      return true;
    default:
      return false;
  }
}

}  // namespace gputrace
