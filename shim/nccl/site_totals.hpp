// How often each place in the program has called NCCL, since the start.
#pragma once

#include "tracer/format/events.hpp"

namespace gputrace::shim {

void count_at_site(const wire::Event& event, const wire::Collective& call);

}  // namespace gputrace::shim
