// The spool files of traces that are copied to a network file system. Unlike the copies they are always current, and
// they remain if the copier was killed.
#pragma once

#include "tracer/reader/catalogue.hpp"

namespace gputrace {

class SpooledTraces {
 public:
  SpooledTraces();

  // Whether any is bound for this file or folder, which need not exist yet.
  bool any_for(const std::string& path) const;
  // Makes each source read its spool file instead of the copy, and adds the spool files for `paths` of which no copy
  // has arrived.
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
