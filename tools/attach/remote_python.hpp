// Python stacks, read from outside the interpreter's process.
#pragma once

#include "tools/attach/address_space.hpp"
#include "tracer/inspect/python_layout.hpp"
#include "tracer/reader/trace.hpp"
#include "tracer/values/frame.hpp"

namespace gputrace {

struct SightedException {
  std::string type;
  std::string message;           // Its first argument, if that is a text.
  std::vector<Frame> traceback;  // Innermost first.
};

class RemotePython {
 public:
  struct Position {
    uint64_t frame;
    uint64_t code;
    int offset;
  };

  // Of the arguments, only `memory` must outlive this object.
  RemotePython(const std::vector<MappedFile>& files, const AddressSpace& space, const RemoteMemory& memory);
  RemotePython(const Target& target, const AddressSpace& space, const RemoteMemory& memory)
      : RemotePython(target.files, space, memory) {}

  bool is_unsupported() const { return runtime_ != 0 && !layout_; }
  // By thread id, as the process itself numbers its threads.
  std::map<int, uint64_t> thread_states() const;
  // Innermost first. Quick enough to call while the thread is stopped; names and lines are resolved afterwards.
  std::vector<Position> positions(uint64_t thread_state) const;
  // Empty for the interpreter's own entry frames.
  std::optional<Frame> resolve(const Position& position) const;
  // The exception whose handler, `finally` or `__exit__` the thread is in.
  std::optional<SightedException> exception_in_flight(uint64_t thread_state) const;
  // Covers variables as well as positions, so it changes even for a loop that is always sampled on the same line.
  uint64_t progress_fingerprint(uint64_t thread_state) const;

 private:
  // A word of an object, at one of python_offset.
  uint64_t member(uint64_t object, int offset) const { return memory_.value(object + offset + layout_->header_growth); }
  std::string text(uint64_t string) const;
  std::string dictionary_state(uint64_t dictionary) const;

  const RemoteMemory& memory_;
  uint64_t runtime_ = 0;
  uint64_t code_type_ = 0;
  std::optional<PythonLayout> layout_;
};

}  // namespace gputrace
