// The names that a PyTorch model gives its modules and parameters.
#pragma once

#include "shim/python/variables.hpp"

namespace gputrace::shim {

// A number for the module that the calling thread works for, at that stack; zero if there is none. Needs no GIL. Only
// the module's address is kept, and its name is recorded by the next survey.
uint16_t module_at(wire::Id stack);

// The rest need the GIL.
void name_running_module();
// Does nothing unless the exception is DistributedDataParallel's complaint about parameters without gradients.
void name_unreduced_parameters(std::span<const TracebackFrame> traceback, const PyObject* exception);

}  // namespace gputrace::shim
