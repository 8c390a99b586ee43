// Reads a wheel's files in place. Archive libraries cannot seek in a compressed file, and an ELF file needs that.
#pragma once

#include <map>
#include <memory>

#include "tools/check/bytes.hpp"

namespace gputrace {

bool is_zip(Bytes& bytes);

// Everything here throws InputError if the archive is damaged.
class Wheel {
 public:
  struct Entry {
    uint64_t header_offset;
    uint64_t packed_size;
    uint64_t size;
    uint16_t method;
    bool is_executable;
  };

  explicit Wheel(MemoryBytes& archive);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  std::unique_ptr<Bytes> open(const Entry& entry) const;

 private:
  MemoryBytes& archive_;
  std::map<std::string, Entry> entries_;
};

}  // namespace gputrace
