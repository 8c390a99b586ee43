// One frame of a stack, in words.
#pragma once

#include <cstdint>
#include <string>

namespace gputrace {

struct Frame {
  bool is_python = false;
  std::string function;
  std::string file;  // Empty if unknown.
  int line = 0;
  std::string library;  // Of a native frame.
  std::string source;   // The line's text, if the evidence holds it.
  uint32_t id = 0;      // Of a Python frame, within its process.
};

}  // namespace gputrace
