#include "shim/loader/loader.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include "shim/base/containers.hpp"
#include "shim/base/fork_gate.hpp"
#include "shim/base/glibc.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/dynamic_section.hpp"
#include "shim/loader/forwarding.hpp"
#include "tracer/arch/arch.hpp"

namespace gputrace::shim {

std::atomic<uint32_t> unload_epoch;

namespace {

constinit Next<int(void*)> next_dlclose("dlclose");

LoadedObject describe(const dl_phdr_info& info) {
  LoadedObject object{info.dlpi_addr, UINT64_MAX, 0, info.dlpi_name, {info.dlpi_phdr, info.dlpi_phnum}};
  for (const ElfW(Phdr) & segment : object.segments) {
    if (segment.p_type != PT_LOAD) continue;
    object.start = std::min(object.start, object.base + segment.p_vaddr);
    object.end = std::max(object.end, object.base + segment.p_vaddr + segment.p_memsz);
  }
  return object;
}

// Calls visit(info) until it returns true.
template <class Visit>
void search_objects(Visit visit) {
  const NoFork no_fork;
  dl_iterate_phdr([](dl_phdr_info* info, size_t, void* data) -> int { return (*static_cast<Visit*>(data))(*info); },
                  &visit);
}

uint64_t unload_count() {
  uint64_t count = 0;
  search_objects([&](const dl_phdr_info& info) { return count = info.dlpi_subs, true; });
  return count;
}

void* find_real_dlsym() {
  if (runs_on_glibc()) return dlvsym(RTLD_NEXT, "dlsym", arch::kOldestGlibc);
  uint64_t address = 0;
  search_objects([&](const dl_phdr_info& info) {
    if (const LoadedObject object = describe(info); defines(object, "dl_iterate_phdr"))
      address = address_of(object, "dlsym");
    return address != 0;
  });
  return reinterpret_cast<void*>(address);
}

}  // namespace

void* real_dlsym(void* handle, const char* name) {
  static std::atomic<void*> function;
  if (function.load(kRelaxed) == nullptr) function = find_real_dlsym();
  void* symbol = reinterpret_cast<decltype(&dlsym)>(function.load(kRelaxed))(handle, name);
  asm volatile("" ::: "memory");  // No tail call: RTLD_NEXT means "after the caller", and that must be the shim.
  return symbol;
}

void* find_symbol(void* handle, const char* name) {
  void* symbol = real_dlsym(handle, name);
  if (symbol == nullptr) dlerror();
  return symbol;
}

std::optional<LoadedObject> object_holding(const void* address) {
  std::optional<LoadedObject> found;
  search_objects([&](const dl_phdr_info& info) {
    if (word(address) < info.dlpi_addr) return false;
    if (const LoadedObject object = describe(info); object.holds(word(address))) found = object;
    return found.has_value();
  });
  return found;
}

std::optional<LoadedObject> object_number(size_t index) {
  std::optional<LoadedObject> found;
  search_objects([&](const dl_phdr_info& info) {
    if (index-- == 0) found = describe(info);
    return found.has_value();
  });
  return found;
}

void for_each_object(void (*visit)(const LoadedObject&, void* data), void* data) {
  search_objects([&](const dl_phdr_info& info) {
    visit(describe(info), data);
    return false;
  });
}

const LoadedObject& shim_object() {
  static constinit LoadedObject object{};
  static bool known;
  if (!load_acquire(known)) {
    object = object_holding(&object).value_or(LoadedObject{});
    store_release(known, true);
  }
  return object;
}

uint64_t load_count() {
  uint64_t count = 0;
  search_objects([&](const dl_phdr_info& info) { return count = info.dlpi_adds, true; });
  return count;
}

LibraryHandle::LibraryHandle(const char* path)
    : handle_(*path == '\0' ? nullptr : dlopen(path, RTLD_LAZY | RTLD_NOLOAD)) {
  if (handle_ == nullptr) dlerror();
}

LibraryHandle::~LibraryHandle() {
  if (handle_ != nullptr) next_dlclose.get()(handle_);
}

void* symbol_beside(const void* sibling, const char* name) {
  const auto object = object_holding(sibling);
  if (!object) return nullptr;
  const LibraryHandle library(object->path);
  return library.get() == nullptr ? nullptr : find_symbol(library.get(), name);
}

size_t read_safely(const void* address, std::span<char> buffer) {
  // process_vm_readv makes partial reads only of whole iovecs, so the first one ends at the page boundary.
  const size_t first = std::min<size_t>(buffer.size(), 4096 - word(address) % 4096);
  char* start = const_cast<char*>(static_cast<const char*>(address));
  const iovec remote[] = {{start, first}, {start + first, buffer.size() - first}};
  const iovec local{buffer.data(), buffer.size()};
  if (const ssize_t size = process_vm_readv(getpid(), &local, 1, remote, 2, 0); size >= 0 || errno == EFAULT)
    return std::max<ssize_t>(size, 0);

  // Some sandboxes and emulators refuse that call. Writing to a pipe also fails, without a signal, at a bad address.
  int ends[2];
  if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return 0;
  if (syscall(SYS_writev, ends[1], &remote[0], 1) > 0) syscall(SYS_writev, ends[1], &remote[1], 1);
  const long size = syscall(SYS_read, ends[0], buffer.data(), buffer.size());
  for (const int end : ends) syscall(SYS_close, end);
  return std::max<long>(size, 0);
}

extern "C" [[gnu::visibility("default")]] int dlclose(void* handle) noexcept {
  const uint64_t before = unload_count();
  const int result = next_dlclose.get()(handle);
  if (unload_count() != before) {
    ++unload_epoch;
    forget_forward_targets();
  }
  return result;
}

}  // namespace gputrace::shim
