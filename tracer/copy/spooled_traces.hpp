// The originals of traces that are copied to a network file system. On their node they are never behind, and they
// remain if the copier was killed.
#pragma once

#include "tracer/reader/catalogue.hpp"

namespace gputrace {

class SpooledTraces {
 public:
  SpooledTraces();

  // Whether any is bound for this file or folder, which need not exist yet.
  bool any_for(const std::string& path) const;
  // Has each source read its original instead, and adds those for `paths` of which no copy has arrived.
  void merge_into(std::vector<Source>& sources, const std::vector<std::string>& paths) const;

 private:
  struct Spooled {
    Source source;
    std::string destination;
    bool was_copied;
  };
  std::vector<Spooled> spooled_;
};

}  // namespace gputrace
