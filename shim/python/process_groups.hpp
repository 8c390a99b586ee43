// Reads PyTorch's own list of process groups, for their names and for who was meant to be in them. Needs the GIL.
#pragma once

#include "tracer/format/layout.hpp"

namespace gputrace::shim {

inline constexpr const char* kGroupsModule = "torch.distributed.distributed_c10d";

// Records those that are new. `site` is where the newest was made, if that is known.
void note_process_groups(wire::Site site = {});

}  // namespace gputrace::shim
