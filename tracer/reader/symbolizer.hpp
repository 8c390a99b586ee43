// Names and lines for native frames, from the libraries on this machine.
#pragma once

#include <map>
#include <memory>
#include <vector>

#include "tracer/values/frame.hpp"

struct Dwfl;

namespace gputrace {

class Symbolizer {
 public:
  // Innermost first: one address may stand for several inlined calls. A library that is absent, or is not the build
  // that ran, gives only an offset.
  std::vector<Frame> frames_at(const std::string& library, const std::string& build_id, uint64_t address);
  static Frame unresolved(const std::string& library, uint64_t address);

 private:
  std::map<std::string, std::shared_ptr<Dwfl>, std::less<>> libraries_;
  std::map<std::pair<std::string, uint64_t>, std::vector<Frame>> known_;
};

}  // namespace gputrace
