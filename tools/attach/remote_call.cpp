#include "tools/attach/remote_call.hpp"

#include <fmt/core.h>
#include <sys/uio.h>

#include <algorithm>

#include "tools/attach/address_space.hpp"
#include "tracer/arch/stopped_thread.hpp"

namespace gputrace {
namespace {

bool is_libc(const MappedFile* file) {
  const std::string_view name = file != nullptr ? base_name(file->path) : "";
  return name.starts_with("libc.so") || name.starts_with("libc-2.") || name.starts_with("libpthread");
}

uint64_t find_sigreturn(const Target& target, const RemoteMemory& memory) {
  for (const MappedFile& file : target.files) {
    if (!is_libc(&file) || !file.has_code) continue;
    if (const size_t at = memory.bytes(file.start, file.end - file.start).find(arch::kSigreturnCode);
        at != std::string::npos)
      return file.start + at;
  }
  return 0;
}

// The thread must not be inside the loader or malloc. So libc may appear in its stack only at the thread's start and in
// the sleep itself, which also rules out signal handlers and libc's callbacks.
bool holds_no_libc_lock(const AddressSpace& space, const std::vector<uint64_t>& stack) {
  constexpr ptrdiff_t kStartFrames = 3;
  const auto in_libc = [&](uint64_t address) { return is_libc(space.file_at(address - 1)); };
  const auto outside = std::find_if_not(stack.begin(), stack.end(), in_libc);
  const auto start = std::find_if(outside, stack.end(), in_libc);
  if (outside == stack.begin() || start == stack.end() || stack.end() - start > kStartFrames) return false;
  return std::none_of(outside, start, [&](uint64_t address) {
    const MappedFile* file = space.file_at(address - 1);
    return file != nullptr && (base_name(file->path).starts_with("ld-") || contains(base_name(file->path), "malloc"));
  });
}

// Unlike /proc/PID/mem, process_vm_readv fails on guard pages. The main thread's stack grows by itself.
bool has_stack_room(int pid, int thread, uint64_t stack_pointer) {
  std::vector<char> room(128 << 10);
  const iovec local{room.data(), room.size()},
      remote{reinterpret_cast<void*>(stack_pointer - room.size()), room.size()};
  return thread == pid || process_vm_readv(pid, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(room.size());
}

}  // namespace

bool start_remote_call(const Target& target, uint64_t function, std::string_view text, uint64_t number) {
  const int pid = target.pid;
  const RemoteMemory memory(pid);
  AddressSpace space(target, memory);
  const arch::RemoteCall call{function, text, number, find_sigreturn(target, memory)};
  if (!target.is_alive()) return false;
  if (call.sigreturn == 0) throw InputError(fmt::format("process {} does not use a glibc that gputrace knows", pid));
  if (contains(status_field(read_proc(pid, "status"), arch::kThreadFeatures), arch::kShadowStack))
    throw InputError(fmt::format("process {} has a shadow stack, which forbids borrowing its threads", pid));
  for (const int thread : numbered_entries(proc_path(pid, "task").c_str())) {
    bool started = false;
    const ThreadCapture result = capture_thread(pid, thread, memory, [&](const ThreadCapture& capture) {
      started = capture.interrupted && arch::is_in_repeatable_wait(thread) &&
                has_stack_room(pid, thread, capture.stack_pointer) &&
                holds_no_libc_lock(space, space.unwind(thread, capture)) && arch::divert(pid, thread, call);
    });
    if (started) return true;
    if (result.refused && thread == pid) throw InputError(explain_refusal(pid));
  }
  return false;
}

}  // namespace gputrace
