#include "tools/attach/occupation.hpp"

#include <fmt/core.h>
#include <sys/syscall.h>

#include <charconv>
#include <filesystem>

#include "tools/attach/target.hpp"

namespace gputrace {
namespace {

Occupation occupation_with(int pid, int descriptor) {
  std::error_code error;
  const std::string file =
      std::filesystem::read_symlink(proc_path(pid, fmt::format("fd/{}", descriptor)).c_str(), error);
  if (file.starts_with("pipe:")) return Occupation::kOnPipe;
  if (file.starts_with("socket:")) return Occupation::kOnSocket;
  if (file.starts_with("/dev/pts") || file.starts_with("/dev/tty")) return Occupation::kOnTerminal;
  return file.starts_with('/') ? Occupation::kOnFile : Occupation::kBlocked;
}

}  // namespace

Occupation occupation_of(int pid, int thread) {
  // It holds "running", or the call's number and arguments.
  const std::string file = read_proc(pid, fmt::format("task/{}/syscall", thread));
  std::string_view state = file;
  if (state.starts_with("running")) return Occupation::kBusy;
  const auto number = parse_integer<long>(take_until(state, ' '));
  if (!number) return Occupation::kUnknown;
  int first = -1;
  const std::string_view digits = slice(take_until(state, ' '), strlen("0x"));
  std::from_chars(digits.begin(), digits.end(), first, 16);
  switch (*number) {
    case SYS_futex:
      return Occupation::kOnLock;
    case SYS_nanosleep:
    case SYS_clock_nanosleep:
      return Occupation::kSleeping;
    case SYS_wait4:
    case SYS_waitid:
      return Occupation::kOnChild;
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_sendto:
    case SYS_connect:
    case SYS_accept4:
      return Occupation::kOnSocket;
    case SYS_read:
    case SYS_readv:
    case SYS_pread64:
    case SYS_write:
    case SYS_writev:
    case SYS_pwrite64:
      return occupation_with(pid, first);
    case SYS_openat:
    case SYS_flock:
    case SYS_fcntl:
    case SYS_fsync:
    case SYS_newfstatat:
    case SYS_getdents64:
      return Occupation::kOnFile;
#ifdef SYS_pause  // Newer architectures have only the later forms of these.
    case SYS_pause:
      return Occupation::kOnSignal;
    case SYS_poll:
    case SYS_epoll_wait:
      return Occupation::kOnDescriptors;
    case SYS_select:
#endif
    case SYS_pselect6:
      // Before 3.11, Python sleeps in this way.
      return first == 0 ? Occupation::kSleeping : Occupation::kOnDescriptors;
    case SYS_ppoll:
    case SYS_epoll_pwait:
      return Occupation::kOnDescriptors;
    case SYS_rt_sigsuspend:
    case SYS_rt_sigtimedwait:
      return Occupation::kOnSignal;
    default:
      return Occupation::kBlocked;
  }
}

}  // namespace gputrace
