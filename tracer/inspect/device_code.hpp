// Which architectures a fat binary, cubin or PTX text holds, and which GPUs can run them.
#pragma once

#include <span>
#include <string_view>

#include "tracer/format/definitions.hpp"

namespace gputrace {

class CodeList {
 public:
  void add(wire::Code code);
  std::span<const wire::Code> items() const { return {codes_, size_}; }

 private:
  wire::Code codes_[64]{};
  size_t size_ = 0;
};

// Reads nothing beyond `image`. An unknown or damaged image gives what could be read.
CodeList list_device_code(std::string_view image);

bool is_fat_binary(std::string_view image);

// For an image that CUDA was given by address alone: follows nvcc's wrapper, and finds the size from the headers.
std::string_view image_at(const void* address);

}  // namespace gputrace
