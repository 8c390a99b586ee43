// Reads a trace that a copier keeps up to date on a network file system.
#pragma once

#include "tracer/reader/trace.hpp"

namespace gputrace {

// Empty if the file is no such copy. Leaves out whatever has not yet arrived in full.
std::optional<Trace> read_copied_trace(const std::string& path, const ReadAt& read, uint64_t length,
                                       const std::function<Liveness(const wire::Header&)>& liveness_of, bool made_here,
                                       Tail tail = {});

}  // namespace gputrace
