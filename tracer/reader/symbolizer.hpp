// Names and lines for native frames, from the libraries on this machine.
#pragma once

#include <map>

#include "tracer/reader/frames.hpp"

struct Dwfl;

namespace gputrace {

class Symbolizer {
 public:
  // Innermost first: one address may stand for several inlined calls. A library that is absent, or is not the build
  // that ran, gives only an offset.
  std::vector<Frame> frames_at(const Trace& trace, const wire::NativeFrame& frame);

 private:
  std::map<std::string, std::shared_ptr<Dwfl>, std::less<>> libraries_;
  std::map<std::pair<std::string, uint64_t>, std::vector<Frame>> known_;
};

}  // namespace gputrace
