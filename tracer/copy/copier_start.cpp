#include "tracer/copy/copier_start.hpp"

#include <gnu/libc-version.h>
#include <link.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <atomic>
#include <cerrno>
#include <csignal>

#include "tracer/inspect/small_file.hpp"

// See shim/base/glibc.hpp.
#pragma weak gnu_get_libc_version
#pragma weak _r_debug

namespace gputrace {
namespace {

constexpr size_t kStack = 32 << 10;
constexpr int kLikeVfork = CLONE_VM | CLONE_VFORK | CLONE_FILES;

std::atomic<int> adopted_copier;

// In a mapping of its own, because the caller may be a signal handler on a small stack.
struct Start {
  PathText loader, libraries, shim;
  const char* spool_file;
  int copier;
  int error;
  char maps[8192];
  alignas(16) char stacks[2][kStack];
};

// From /proc, since the loader's own lists may not be read in a signal handler.
void find_file_at(const void* address, std::span<char> buffer, PathText& path) {
  const auto wanted = reinterpret_cast<uint64_t>(address);
  const Descriptor maps(open("/proc/self/maps", O_RDONLY | O_CLOEXEC));
  size_t carried = 0;
  for (ssize_t got = 0; maps && (got = read(maps.get(), &buffer[carried], buffer.size() - carried)) > 0;) {
    std::string_view rest(buffer.data(), carried + got);
    while (contains(rest, "\n")) {
      std::string_view line = take_until(rest, '\n');
      if (parse_integer<uint64_t>(take_until(line, '-'), 16).value_or(0) > wanted) return;
      if (parse_integer<uint64_t>(take_until(line, ' '), 16).value_or(0) <= wanted) continue;
      // If the library has been upgraded since it was loaded, use the new file of the same name.
      path << slice(line, line.find('/'));
      path.shorten(path.view().rfind(" (deleted)"));
      return;
    }
    carried = rest.size() < buffer.size() ? rest.size() : 0;
    memmove(buffer.data(), rest.data(), carried);
  }
}

// These two run in the job's memory, so they make bare system calls, which no other preloaded library can hook.
int become_copier(void* data) {
  auto& start = *static_cast<Start*>(data);
  const char* arguments[] = {start.loader.c_str(), "--library-path", start.libraries.c_str(),
                             start.shim.c_str(),   start.spool_file, nullptr};
  const char* no_variables[] = {nullptr};
  syscall(SYS_execve, arguments[0], arguments, no_variables);
  start.error = errno;
  return 0;
}

int start_and_abandon_copier(void* data) {
  auto& start = *static_cast<Start*>(data);
  // Signals to the job's process group must not reach the copier, which has work to do after the job is killed.
  syscall(SYS_setsid);
  start.copier = clone(become_copier, start.stacks[1] + kStack, kLikeVfork | SIGCHLD, data);
  if (start.copier < 0) start.error = errno;
  if (start.copier > 0 && start.error != 0) syscall(SYS_wait4, start.copier, nullptr, 0, nullptr);
  return 0;
}

bool adopts_orphans() {
  int is_subreaper = 0;
  return getpid() == 1 || (prctl(PR_GET_CHILD_SUBREAPER, &is_subreaper) == 0 && is_subreaper != 0);
}

}  // namespace

int start_copier_process(std::string_view shim, const char* spool_file) {
  void* memory = mmap(nullptr, sizeof(Start), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return errno;
  Start& start = *static_cast<Start*>(memory);
  start.spool_file = spool_file;
  // AT_BASE is zero if the program was started by running the loader directly.
  const uintptr_t loader = getauxval(AT_BASE) != 0 ? getauxval(AT_BASE) : _r_debug.r_ldbase;
  find_file_at(reinterpret_cast<const void*>(loader), start.maps, start.loader);
  find_file_at(gnu_get_libc_version(), start.maps, start.libraries);
  start.libraries.shorten(start.libraries.view().rfind('/'));
  if ((start.shim << shim).empty()) find_file_at(reinterpret_cast<const void*>(&become_copier), start.maps, start.shim);

  // The copier inherits this mask, which blocks all signals. The intermediate child has no exit signal, which hides it
  // from the job's waits.
  const uint64_t all = ~uint64_t{0};
  uint64_t before = 0;
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
  if (const int child = clone(start_and_abandon_copier, start.stacks[0] + kStack, kLikeVfork, &start); child > 0)
    syscall(SYS_wait4, child, nullptr, __WCLONE, nullptr);
  else
    start.error = errno;
  const int error = start.error;
  if (error == 0 && adopts_orphans()) adopted_copier = start.copier;
  syscall(SYS_rt_sigprocmask, SIG_SETMASK, &before, nullptr, sizeof before);
  munmap(memory, sizeof(Start));
  return error;
}

bool has_adopted_copier() { return adopted_copier != 0; }

bool copier_is_only_child() {
  FixedText<16> alone;
  alone << adopted_copier.load() << ' ';
  bool has_copier = false, has_other = false;
  const Descriptor threads(open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for_each_entry(threads.get(), [&](const char* thread) {
    char buffer[32];
    FixedText<64> path;
    const std::string_view children =
        read_small_file((path << "/proc/self/task/" << thread << "/children").c_str(), buffer);
    if (!children.empty()) (children == alone.view() ? has_copier : has_other) = true;
    return !has_other;
  });
  return has_copier && !has_other;
}

}  // namespace gputrace
