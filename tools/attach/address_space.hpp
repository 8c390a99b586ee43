// The libraries of another process: their symbols, and unwinding through them.
#pragma once

#include "tools/attach/target.hpp"
#include "tools/attach/thread_capture.hpp"

struct Dwfl;

namespace gputrace {

class AddressSpace {
 public:
  // Both must outlive it.
  AddressSpace(const Target& target, const RemoteMemory& memory);
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;
  ~AddressSpace();

  const MappedFile* file_at(uint64_t address) const;
  wire::Library describe(const MappedFile& file) const;
  // Zero if the file does not define it.
  uint64_t symbol(const MappedFile& file, std::string_view name) const;
  // Return addresses, innermost first.
  std::vector<uint64_t> unwind(int thread, const ThreadCapture& capture);

 private:
  struct Callbacks;

  const Target& target_;
  const RemoteMemory& memory_;
  Dwfl* session_;
  const ThreadCapture* capture_ = nullptr;
  std::string vdso_;
};

}  // namespace gputrace
