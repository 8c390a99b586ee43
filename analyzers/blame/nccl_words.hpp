// Joins a failure to NCCL's last error, which may be left over from a warning that did no harm.
#pragma once

#include "analyzers/model/process.hpp"

namespace gputrace {

// Sets the incident's nccl_said and nccl_cause.
void add_nccl_words(const Process& process, Incident& incident);

// Whether the cause lies in the transport between the ranks, so that the rank which reported it is not at fault.
bool is_of_transport(const Incident& incident);

}  // namespace gputrace
