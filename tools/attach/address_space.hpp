// The libraries of another process: their symbols, and unwinding through them.
#pragma once

#include "tools/attach/stack_unwinder.hpp"
#include "tools/attach/target.hpp"
#include "tools/attach/thread_capture.hpp"

struct Dwfl;

namespace gputrace {

const MappedFile* file_at(const std::vector<MappedFile>& files, uint64_t address);

class AddressSpace {
 public:
  // The files and the memory must outlive it.
  AddressSpace(const std::vector<MappedFile>& files, const RemoteMemory& memory);
  AddressSpace(const Target& target, const RemoteMemory& memory) : AddressSpace(target.files, memory) {}
  AddressSpace(const AddressSpace&) = delete;
  AddressSpace& operator=(const AddressSpace&) = delete;
  ~AddressSpace();

  const MappedFile* file_at(uint64_t address) const { return gputrace::file_at(files_, address); }
  wire::Library describe(const MappedFile& file) const;
  // Zero if the file does not define it.
  uint64_t symbol(const MappedFile& file, std::string_view name) const;
  // Return addresses, innermost first.
  std::vector<uint64_t> unwind(int /*thread*/, const ThreadCapture& capture) const { return unwinder_.unwind(capture); }

 private:
  struct Callbacks;

  std::optional<StackUnwinder::Library> library_at(uint64_t address) const;

  const std::vector<MappedFile>& files_;
  const RemoteMemory& memory_;
  Dwfl* session_;
  std::string vdso_;
  StackUnwinder unwinder_{[this](uint64_t address) { return library_at(address); }};
};

}  // namespace gputrace
