// Reads device code (fat binaries, cubins and PTX) and decides which part of it a GPU can run.
#pragma once

#include <cuda.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace sim {

struct Parameter {
  size_t offset = 0;
  size_t size = 0;
};

struct Kernel {
  std::vector<Parameter> parameters;
  int registers = 32;  // For each thread. PTX does not say.
  int static_shared_bytes = 0;
  int most_threads = 1024;  // For each block; less with __launch_bounds__.
};

// What one cubin or PTX file defines.
struct Program {
  int sm = 0;
  std::map<std::string, Kernel> kernels;
  std::map<std::string, size_t> variables;
};

enum class Compression { kNone, kLz4, kZstd };

// One cubin or PTX file inside an image.
struct Code {
  bool is_ptx = false;
  int sm = 0;
  char suffix = 0;      // 'a', 'f' or none.
  int ptx_version = 0;  // 87 for PTX 8.7.
  std::string_view stored;
  Compression compression = Compression::kNone;
  size_t full_size = 0;
};

// CUDA's loaders take a bare pointer; this finds the extent, and looks through a fat binary's wrapper.
std::string_view measure_image(const void* image);
// Empty if the image is not device code.
std::vector<Code> list_code(std::string_view image);
CUresult choose_code(const std::vector<Code>& choices, int sm, const Code*& chosen);
CUresult read_program(const Code& code, Program& program);

// Out-of-range reads give zeros.
template <class T>
T read_at(std::string_view bytes, size_t offset) {
  T value{};
  if (offset <= bytes.size() && sizeof value <= bytes.size() - offset) {
    bytes.copy(reinterpret_cast<char*>(&value), sizeof value, offset);
  }
  return value;
}

inline std::string_view slice(std::string_view bytes, size_t offset, size_t size) {
  return offset <= bytes.size() ? bytes.substr(offset, size) : std::string_view();
}

// programs.cpp
std::string_view cubin_section(std::string_view cubin, std::string_view name);
void read_cubin(std::string_view cubin, Program& program);
void read_ptx(std::string_view text, Program& program);
// The word after a directive such as ".target".
std::string ptx_directive(std::string_view text, std::string_view directive);

}  // namespace sim
