// What the threads of a process were doing when `gputrace attach` looked.
#pragma once

#include "analyzers/model/process.hpp"
#include "tracer/format/snapshot.hpp"

namespace gputrace {

using ThreadStack = Defined<wire::ThreadStack>;

// The driver, the runtime or NCCL.
bool is_gpu_library(std::string_view path);

// It ran without the shim, so its lack of calls means nothing.
bool is_snapshot_only(const Trace& trace);

// The shim was injected, so the trace lacks what came before.
bool started_late(const Trace& trace);

std::optional<ThreadStack> main_thread(const Trace& trace);

// Of the program's own threads that are inside CUDA, NCCL or torch.distributed, the one that was still for longest.
std::optional<ThreadStack> waiting_thread(const Trace& trace);

}  // namespace gputrace
