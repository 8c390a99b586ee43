// Reads another process's memory while it runs. An address that is not mapped gives nothing.
#pragma once

#include <cstdint>
#include <string>

#include "tracer/inspect/process_status.hpp"

namespace gputrace {

class RemoteMemory {
 public:
  explicit RemoteMemory(int pid) : file_(open(proc_path(pid, "mem").c_str(), O_RDONLY | O_CLOEXEC)) {}

  bool is_readable() const { return static_cast<bool>(file_); }

  // False once the process has ended or called exec, even if its pid has been reused. Until then, reading an unmapped
  // address is an error; afterwards it gives end of file.
  bool is_in_use() const {
    char byte = 0;
    return is_readable() && pread(file_.get(), &byte, 1, 0) != 0;
  }

  // Shorter than `size` where the mapping ends.
  std::string bytes(uint64_t address, size_t size) const {
    std::string result(size, '\0');
    result.resize(std::max<ssize_t>(pread(file_.get(), result.data(), size, static_cast<off_t>(address)), 0));
    return result;
  }

  template <class T = uint64_t>
  T value(uint64_t address) const {
    T result{};
    return pread(file_.get(), &result, sizeof result, static_cast<off_t>(address)) == sizeof result ? result : T{};
  }

 private:
  Descriptor file_;
};

}  // namespace gputrace
