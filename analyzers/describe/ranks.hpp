// Processes, communicators and places as a report words them.
#pragma once

#include "analyzers/describe/calls.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

// "rank 1", "rank 1 of world 2", or "process 41" if it has no rank.
std::string name_of(const Process& process);
// " on node1", or nothing if no evidence names its host.
std::string on_host(const Process& process);
// "ranks 0, 2-3"
std::string names_of(const Processes& processes);
// The same; or "cuda:0-1" if one process holds them all.
std::string names_of(const Members& members);
// In order, each once.
std::vector<int> ranks_of(const Processes& processes);
Processes processes_of(const Members& members);
// By world and rank, each once.
Processes in_rank_order(Processes processes);

// "was killed by SIGKILL"
std::string ending_of(const Process& process);

// "train.py:33", relative to the process's working folder.
std::string short_location(const Process& process, const Frame& frame);
// The same for the user's own frame at a site, or "an unknown place".
std::string where(Locator& locator, const Process& process, Site site);

// The framework's group with the same ranks. Null if there is none, or if there are several and the order of creation
// cannot tell them apart.
const Group* group_of(const Communicator& communicator);
// "group tp (ranks 0-3)", or else "the 4-rank communicator created at train.py:13"
std::string communicator_name(Locator& locator, const Communicator& communicator);
// " at step 1,204", or nothing.
std::string at_step(std::optional<uint64_t> step);
// The first three cells of a row: ranks, hosts and GPUs.
std::vector<std::string> rank_cells(const Members& members);
// The NCCL variables that bear on the transport.
std::vector<std::string> transport_settings(const Process& process);

}  // namespace gputrace
