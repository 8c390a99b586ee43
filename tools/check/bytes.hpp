// Random access to files of gigabytes, of which only a few pages matter.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>

namespace gputrace {

class Bytes {
 public:
  Bytes() = default;
  Bytes(const Bytes&) = delete;
  Bytes& operator=(const Bytes&) = delete;
  virtual ~Bytes() = default;

  virtual uint64_t size() const = 0;
  // The result is shorter than `length` at the end of the file, and is valid until the next call.
  virtual std::string_view view(uint64_t offset, uint64_t length) = 0;

  // Zero if the value lies outside the file.
  template <class T>
  T read(uint64_t offset) {
    T value{};
    if (const std::string_view bytes = view(offset, sizeof value); bytes.size() == sizeof value)
      memcpy(&value, bytes.data(), sizeof value);
    return value;
  }
};

class MemoryBytes : public Bytes {
 public:
  explicit MemoryBytes(std::string_view content) : content_(content) {}
  uint64_t size() const override { return content_.size(); }
  std::string_view view(uint64_t offset, uint64_t length) override;

 protected:
  std::string_view content_;
};

class FileBytes : public MemoryBytes {
 public:
  // Throws InputError.
  explicit FileBytes(const std::string& path);
  ~FileBytes() override;
};

}  // namespace gputrace
