#include "tracer/reader/frames.hpp"

#include <cxxabi.h>

#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

// A caller is defined before its callees, so no sound stack has a cycle.
template <class Record>
std::vector<Defined<Record>> chain(const Trace& trace, wire::Id innermost) {
  std::vector<Defined<Record>> frames;
  for (auto frame = trace.find<Record>(innermost); frame && frames.size() < limits::kFrames;
       frame = trace.find<Record>(frame->caller < frame->id ? frame->caller : 0)) {
    frames.push_back(*frame);
  }
  return frames;
}

}  // namespace

std::vector<Frame> python_frames(const Trace& trace, wire::Id innermost) {
  std::vector<Frame> frames;
  const auto text = [&](wire::Id id) { return std::string(slice(trace.text(id), 0, limits::kFrameText)); };
  for (const auto& frame : chain<wire::PythonFrame>(trace, innermost))
    frames.push_back({true, text(frame.function), text(frame.file), frame.line, "", text(frame.source), frame.id});
  return frames;
}

std::vector<Defined<wire::NativeFrame>> native_frames(const Trace& trace, wire::Id innermost) {
  return chain<wire::NativeFrame>(trace, innermost);
}

std::string_view library_path(const Trace& trace, wire::Id library) {
  const auto record = trace.find<wire::Library>(library);
  return record ? slice(record->tail, 0, limits::kFrameText) : "";
}

std::string demangle(std::string_view name) {
  std::string text(name);
  if (!name.starts_with("_Z")) return text;
  const std::unique_ptr<char, decltype(&free)> readable(abi::__cxa_demangle(text.c_str(), nullptr, nullptr, nullptr),
                                                        free);
  return readable ? readable.get() : text;
}

std::string bare_function_name(std::string_view demangled) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)";
  std::string name;
  int depth = 0;
  for (size_t i = 0; i < demangled.size(); ++i) {
    const char letter = demangled[i];
    if (demangled.substr(i).starts_with(kAnonymous))
      i += kAnonymous.size() - 1;
    else if (letter == '<')
      ++depth;
    else if (letter == '>')
      --depth;
    else if (depth != 0)
      continue;
    else if (letter == '(')
      break;
    else if (letter == ':' || letter == ' ')
      name.clear();
    else
      name += letter;
  }
  return name;
}

}  // namespace gputrace
