// Stacks as a trace records them.
#pragma once

#include "tracer/reader/trace.hpp"

namespace gputrace {

struct Frame {
  bool is_python = false;
  std::string function;
  std::string file;  // Empty if unknown.
  int line = 0;
  std::string library;  // Of a native frame.
  std::string source;   // The line's text, if the trace holds it.
  wire::Id id = 0;
};

// Innermost first, like all stacks.
std::vector<Frame> python_frames(const Trace& trace, wire::Id innermost);
std::vector<Defined<wire::NativeFrame>> native_frames(const Trace& trace, wire::Id innermost);
std::string_view library_path(const Trace& trace, wire::Id library);

// The name itself if it is not mangled.
std::string demangle(std::string_view name);
// Without return type, scopes, template arguments and parameters.
std::string bare_function_name(std::string_view demangled);

}  // namespace gputrace
