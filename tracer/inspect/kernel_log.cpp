#include "tracer/inspect/kernel_log.hpp"

#include <cerrno>
#include <ctime>

namespace gputrace {
namespace {

using Kind = KernelEvent::Kind;

// Empty if the text has no such marker.
std::string_view after(std::string_view text, std::string_view marker) {
  const size_t at = text.find(marker);
  return at != std::string_view::npos ? slice(text, at + marker.size()) : "";
}

template <class Integer = int>
Integer leading_number(std::string_view text, int base = 10) {
  Integer number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number, base);
  return number;
}

// "0000:9b:00", perhaps after "PCI:", and perhaps before a function number or a MIG instance.
void set_pci_address(KernelEvent& event, std::string_view text) {
  if (text.starts_with("PCI:")) text = slice(text, 4);
  text = slice(text, 0, text.find_first_not_of("0123456789abcdefABCDEF:"));
  constexpr size_t kLength = std::string_view("0000:9b:00").size();
  FixedText<sizeof event.pci_bus_id> address;
  for (const char letter : slice(text, text.size() - std::min(text.size(), kLength)))
    address << static_cast<char>(letter >= 'A' && letter <= 'F' ? letter - 'A' + 'a' : letter);
  set_field(event.pci_bus_id, (address << ".0").view());
}

// "faulted @ 0x7f5a_e7504000. Fault is of type FAULT_PDE ACCESS_TYPE_VIRT_READ"
void read_fault(KernelEvent& event, std::string_view text) {
  const std::string_view address = after(text, "faulted @ 0x");
  if (address.empty()) return;
  event.address = leading_number<uint64_t>(address, 16);
  const std::string_view rest = slice(address, address.find_first_not_of("0123456789abcdef"));
  if (rest.starts_with('_')) event.address = event.address << 32 | leading_number<uint64_t>(slice(rest, 1), 16);
  event.access = contains(text, "_READ") ? KernelEvent::Access::kRead : KernelEvent::Access::kWrite;
}

KernelEvent read_xid(Kind kind, std::string_view text) {
  KernelEvent event{
      .code = leading_number(after(text, "): ")), .pid = leading_number(after(text, "pid=")), .kind = kind};
  set_pci_address(event, text);
  read_fault(event, text);
  if (contains(text, " Fatal")) event.gravity = KernelEvent::Gravity::kFatal;
  if (contains(text, " Nonfatal") || contains(text, " Non-fatal")) event.gravity = KernelEvent::Gravity::kNotFatal;
  if (const std::string_view action = after(after(text, "recovery action changed"), " to 0x"); !action.empty())
    event.recovery = static_cast<Recovery>(leading_number<int8_t>(action, 16));
  return event;
}

int64_t now_ns(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000 + now.tv_nsec;
}

}  // namespace

std::optional<KernelEvent> parse_kernel_message(std::string_view text) {
  KernelEvent event;
  if (contains(text, "NVRM: Xid (")) {
    event = read_xid(Kind::kXid, after(text, "NVRM: Xid ("));
  } else if (contains(text, ": SXid (")) {
    event = read_xid(Kind::kSwitchXid, after(text, ": SXid ("));
  } else if (contains(text, "NVRM: GPU ") && contains(text, "fallen off the bus")) {
    event.kind = Kind::kFellOffBus;
    set_pci_address(event, after(text, contains(text, "NVRM: GPU at ") ? "NVRM: GPU at " : "NVRM: GPU "));
  } else if (contains(text, "Killed process ")) {
    event.kind = Kind::kMemoryKill;
    event.pid = leading_number(after(text, "Killed process "));
  } else {
    return std::nullopt;
  }
  event.is_from_log = 1;
  return event;
}

KernelLog::KernelLog() : file_(open("/dev/kmsg", O_RDONLY | O_NONBLOCK | O_CLOEXEC)) {}

// A record is "priority,sequence,microseconds since boot,flags;message".
std::span<KernelEvent> KernelLog::read(std::span<KernelEvent> events, int64_t since_ns) const {
  const int64_t boot_ns = now_ns(CLOCK_REALTIME) - now_ns(CLOCK_MONOTONIC);
  size_t count = 0;
  // A host in trouble can write faster than this reads.
  int lines_left = 200'000;
  const auto take = [&](std::string_view line) {
    // Programs may write to the log too, but never with the kernel's own priorities.
    constexpr int kLowestOfKernel = 7;
    const bool is_kernels = parse_integer(take_until(line, ',')).value_or(INT32_MAX) <= kLowestOfKernel;
    take_until(line, ',');
    const int64_t time_ns = boot_ns + leading_number<int64_t>(line) * 1000;
    std::optional<KernelEvent> event = is_kernels && time_ns >= since_ns ? parse_kernel_message(line) : std::nullopt;
    if (!event) return --lines_left > 0;
    event->time_ns = time_ns;
    // One fault can fill many lines.
    const auto repeats = [&](const KernelEvent& earlier) {
      return earlier.kind == event->kind && earlier.code == event->code && earlier.pid == event->pid &&
             field_text(earlier.pci_bus_id) == field_text(event->pci_bus_id) &&
             time_ns - earlier.time_ns < 1'000'000'000;
    };
    if (std::ranges::none_of(events.first(std::min(count, events.size())), repeats))
      events[count++ % events.size()] = *event;
    return --lines_left > 0;
  };
  // EPIPE says that records were overwritten before they were read.
  do {
    errno = 0;
    for_each_line(file_.get(), take);
  } while (errno == EPIPE && --lines_left > 0);
  return events.first(std::min(count, events.size()));
}

}  // namespace gputrace
