// The dynamic loader, as the shim itself needs it.
#pragma once

#include <link.h>

#include <atomic>
#include <optional>

#include "tracer/format/layout.hpp"
#include "tracer/inspect/small_file.hpp"

namespace gputrace::shim {

// glibc's dlsym, bypassing the shim's hook.
void* real_dlsym(void* handle, const char* name);
// Like real_dlsym, but leaves no error behind for the job's dlerror.
void* find_symbol(void* handle, const char* name);

// The definition that a libc hook hides.
template <class Function>
class Next {
 public:
  explicit constexpr Next(const char* name) : name_(name) {}
  Function* get() {
    if (function_.load(std::memory_order_relaxed) == nullptr)
      function_ = find_symbol(reinterpret_cast<void*>(-1L), name_);
    return reinterpret_cast<Function*>(function_.load(std::memory_order_relaxed));
  }

 private:
  const char* name_;
  std::atomic<void*> function_ = nullptr;
};

struct LoadedObject {
  uint64_t base;
  uint64_t start;
  uint64_t end;
  const char* path;  // Empty for the main program.
  std::span<const ElfW(Phdr)> segments;

  bool holds(uint64_t address) const { return address >= start && address < end; }
};

std::optional<LoadedObject> object_holding(const void* address);
std::optional<LoadedObject> object_number(size_t index);
// With the loader's list locked, so `visit` may read the objects, but must not call the loader.
void for_each_object(void (*visit)(const LoadedObject&, void* data), void* data);
template <class Visit>
void for_each_object(Visit visit) {
  for_each_object([](const LoadedObject& object, void* data) { (*static_cast<Visit*>(data))(object); }, &visit);
}
const LoadedObject& shim_object();
// Changes when a library is loaded.
uint64_t load_count();

// Changes when a library is unloaded, which makes remembered addresses meaningless.
extern std::atomic<uint32_t> unload_epoch;

// A reference to a library that is already loaded.
class LibraryHandle {
 public:
  explicit LibraryHandle(const char* path);
  LibraryHandle(const LibraryHandle&) = delete;
  LibraryHandle& operator=(const LibraryHandle&) = delete;
  ~LibraryHandle();
  void* get() const { return handle_; }

 private:
  void* handle_;
};

// A function of the library that holds `sibling`.
void* symbol_beside(const void* sibling, const char* name);

// Copies from memory that may not be mapped. Returns how many bytes it could read.
size_t read_safely(const void* address, std::span<char> buffer);

}  // namespace gputrace::shim
