// Files and folders without allocation, for code that may run in a signal handler.
#pragma once

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <span>

#include "tracer/format/text.hpp"

namespace gputrace {

using PathText = FixedText<1024>;

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_;
};

// The start of the file; empty if it cannot be read.
inline std::string_view read_small_file(const char* path, std::span<char> buffer) {
  const Descriptor file(open(path, O_RDONLY | O_CLOEXEC));
  const ssize_t size = file ? read(file.get(), buffer.data(), buffer.size()) : 0;
  return {buffer.data(), static_cast<size_t>(std::max<ssize_t>(size, 0))};
}

// glibc exports fstatat only from 2.33, and the shim needs just 2.28. With an empty name, this describes `folder`
// itself.
inline bool status_at(int folder, const char* name, struct stat& status) {
  return syscall(SYS_newfstatat, folder, name, &status, AT_SYMLINK_NOFOLLOW | AT_EMPTY_PATH) == 0;
}

// Calls visit(name) until it returns false.
template <class Visit>
void for_each_entry(int folder, Visit visit) {
  alignas(dirent64) char buffer[2048];
  lseek(folder, 0, SEEK_SET);
  for (long size = 0; (size = syscall(SYS_getdents64, folder, buffer, sizeof buffer)) > 0;) {
    for (long offset = 0; offset < size;) {
      const auto* entry = reinterpret_cast<const dirent64*>(buffer + offset);
      if (!visit(static_cast<const char*>(entry->d_name))) return;
      offset += entry->d_reclen;
    }
  }
}

// Calls visit(line) until it returns false, or nothing more can be read. Passes over lines that are too long.
template <class Visit>
void for_each_line(int file, Visit visit) {
  char buffer[4096];
  size_t kept = 0;
  for (ssize_t size = 0; (size = read(file, buffer + kept, sizeof buffer - kept)) > 0;) {
    std::string_view text(buffer, kept + size);
    while (contains(text, "\n")) {
      if (!visit(take_until(text, '\n'))) return;
    }
    kept = text.size() < sizeof buffer / 2 ? text.size() : 0;
    memmove(buffer, text.data(), kept);
  }
  if (kept != 0) visit(std::string_view(buffer, kept));
}

// Reads environ itself: programs such as bash replace getenv with their own.
inline const char* variable(std::string_view name) {
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (strncmp(*entry, name.data(), name.size()) == 0 && (*entry)[name.size()] == '=') return *entry + name.size() + 1;
  }
  return nullptr;
}

inline std::string_view variable_text(std::string_view name) {
  const char* value = variable(name);
  return value == nullptr ? "" : value;
}

}  // namespace gputrace
