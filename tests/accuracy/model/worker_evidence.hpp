// The calls, operations, work in flight and waits that one worker leaves in its process's trace.
#pragma once

#include "tests/accuracy/model/recording.hpp"

namespace accuracy {

// The worker's members, and the process's state, must be there already.
void record_worker(Recording& recording, int worker, const WorkerHistory& history);

}  // namespace accuracy
