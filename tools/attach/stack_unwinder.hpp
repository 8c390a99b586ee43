// Unwinds copied stacks with libunwind. It reads only the copy and the libraries' files, never the process.
#pragma once

#include <functional>
#include <optional>

#include "tools/attach/thread_capture.hpp"

struct Elf;
struct unw_addr_space;

namespace gputrace {

class StackUnwinder {
 public:
  struct Library {
    Elf* file;
    uint64_t base;  // What the process adds to the file's addresses.
  };
  using LibraryAt = std::function<std::optional<Library>(uint64_t address)>;

  explicit StackUnwinder(LibraryAt library_at);
  StackUnwinder(const StackUnwinder&) = delete;
  StackUnwinder& operator=(const StackUnwinder&) = delete;
  ~StackUnwinder();

  // Return addresses, innermost first.
  std::vector<uint64_t> unwind(const ThreadCapture& capture) const;

 private:
  LibraryAt library_at_;
  unw_addr_space* space_;
};

}  // namespace gputrace
