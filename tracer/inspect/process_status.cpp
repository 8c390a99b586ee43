#include "tracer/inspect/process_status.hpp"

#include <sys/file.h>
#include <sys/utsname.h>

#include <cerrno>
#include <csignal>
#include <ctime>

#include "tracer/copy/format.hpp"

namespace gputrace {

PathText proc_path(int pid, std::string_view entry) {
  PathText path;
  path << "/proc/" << pid << '/' << entry;
  return path;
}

std::optional<ProcessStatus> process_status(int pid) {
  char buffer[1024];
  // The main thread's entry has all these fields, and spares the kernel a sum over every thread.
  PathText path = proc_path(pid, "task/");
  path << pid << "/stat";
  std::string_view text = read_small_file(path.c_str(), buffer);
  const size_t name_start = text.find('(');
  const size_t name_end = text.rfind(')');
  if (name_start == std::string_view::npos || name_end == std::string_view::npos) return std::nullopt;
  ProcessStatus status{};
  set_field(status.name, slice(text, name_start + 1, name_end - name_start - 1));
  text = slice(text, name_end + 2);
  // The kernel turns any fatal signal into a pending SIGKILL, and sets PF_SIGNALED when the thread acts on it.
  constexpr uint64_t kSignaledFlag = 0x400, kExitingFlag = 0x4;
  constexpr uint64_t kPendingKill = 1U << (SIGKILL - 1);
  for (int number = 3; number <= 31; ++number) {
    const std::string_view field = take_until(text, ' ');
    if (number == 3 && !field.empty()) status.state = field[0];
    if (number == 4) status.parent = parse_integer(field).value_or(0);
    if (number == 5) status.group = parse_integer(field).value_or(0);
    if (number == 9) status.is_dying = (parse_integer<uint64_t>(field).value_or(0) & kSignaledFlag) != 0;
    if (number == 9) status.is_exiting = (parse_integer<uint64_t>(field).value_or(0) & kExitingFlag) != 0;
    if (number == 22) status.start = parse_integer<uint64_t>(field).value_or(0);
    if (number == 31) status.is_dying |= (parse_integer<uint64_t>(field).value_or(0) & kPendingKill) != 0;
  }
  return status;
}

void identify_machine(wire::Identity& identity) {
  utsname names{};
  uname(&names);
  set_field(identity.host, names.nodename);
  char buffer[64];
  std::string_view boot_id = read_small_file("/proc/sys/kernel/random/boot_id", buffer);
  set_field(identity.boot_id, take_until(boot_id, '\n'));
  const ssize_t size = readlink("/proc/self/ns/pid", buffer, sizeof buffer);
  std::string_view link(buffer, std::max<ssize_t>(size, 0));
  take_until(link, '[');
  identity.pid_namespace = parse_integer<uint64_t>(take_until(link, ']')).value_or(0);
}

Liveness writer_liveness(int file, const wire::Header& header, const wire::Identity& here) {
  if (header.ending != wire::Ending::kNone) return Liveness::kEnded;
  // A copy says when it was last renewed, and whether its writer was there then.
  constexpr int64_t kFreshSeconds = 15;
  if (wire::CopyHeader copy{}; pread(file, &copy, sizeof copy, 0) == sizeof copy && copy.magic == wire::kCopyMagic) {
    if (copy.writer_gone != 0) return Liveness::kEnded;
    if (std::abs(time(nullptr) - copy.copied_ns / 1'000'000'000) < kFreshSeconds) return Liveness::kAlive;
  }
  const wire::Identity& writer = header.identity;
  const bool same_boot = field_text(writer.boot_id) == field_text(here.boot_id);
  const bool same_pids = same_boot && writer.pid_namespace == here.pid_namespace;
  const auto status = same_pids ? process_status(writer.pid) : std::nullopt;
  const bool is_listed = status && status->start == writer.process_start;
  // A dying writer still holds its lock, and would seem to outlive ranks that were killed with it.
  if (is_listed && status->is_dying) return Liveness::kEnded;
  const bool takes_lock = (header.flags & wire::kLockedWhileLive) != 0;
  if (takes_lock) {
    if (flock(file, LOCK_SH | LOCK_NB) == 0) {
      flock(file, LOCK_UN);
    } else if (errno == EWOULDBLOCK) {
      return Liveness::kAlive;
    }
  }
  // A free lock proves little: this may be a copy, or locks may not reach across hosts.
  if (!same_boot) return Liveness::kUnknown;
  if (!same_pids) return takes_lock ? Liveness::kEnded : Liveness::kUnknown;
  return is_listed && status->state != 'Z' ? Liveness::kAlive : Liveness::kEnded;
}

bool read_header(int file, wire::Header& header) {
  return pread(file, &header, sizeof header, 0) == sizeof header &&
         memcmp(header.magic, wire::kMagic, sizeof wire::kMagic) == 0 && header.version == wire::kVersion;
}

}  // namespace gputrace
