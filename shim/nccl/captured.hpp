// Collectives in CUDA graphs. They do not run when captured, and run at each launch without a call to NCCL.
#pragma once

#include "shim/nccl/communicators.hpp"

namespace gputrace::shim {

void add_captured(uint64_t graph, Communicator& communicator, const wire::Collective& operation);
// Makes `graph` hold what `source` holds, which is nothing if that is zero.
void copy_captured(uint64_t graph, uint64_t source);
void replay_captured(uint64_t executable, Call& launch);

}  // namespace gputrace::shim
