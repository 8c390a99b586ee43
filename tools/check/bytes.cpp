#include "tools/check/bytes.hpp"

#include <sys/mman.h>
#include <sys/stat.h>

#include "tracer/reader/trace.hpp"

namespace gputrace {

std::string_view MemoryBytes::view(uint64_t offset, uint64_t length) { return slice(content_, offset, length); }

FileBytes::FileBytes(const std::string& path) : MemoryBytes({}) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (!file || fstat(file.get(), &status) != 0) throw InputError(strerror(errno));
  if (!S_ISREG(status.st_mode)) throw InputError("it is not a regular file");
  if (status.st_size == 0) return;
  void* start = mmap(nullptr, status.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (start == MAP_FAILED) throw InputError(strerror(errno));
  // Reading ahead would fetch the kernels that lie between the headers.
  madvise(start, status.st_size, MADV_RANDOM);
  content_ = {static_cast<const char*>(start), static_cast<size_t>(status.st_size)};
}

FileBytes::~FileBytes() {
  if (!content_.empty()) munmap(const_cast<char*>(content_.data()), content_.size());
}

}  // namespace gputrace
