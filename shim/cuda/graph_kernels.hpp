// Which kernels each graph holds, so that a fault in a replay has suspects.
#pragma once

#include "tracer/format/layout.hpp"

namespace gputrace::shim {

void add_captured_kernel(uint64_t graph, wire::Id kernel, wire::Site site);
// Makes the graph hold what `source` does, or nothing if that is zero.
void copy_captured_kernels(uint64_t graph, uint64_t source);
// Its last GraphNode; zero if it has none.
wire::Id captured_kernels(uint64_t graph);

}  // namespace gputrace::shim
