// Communicators and waits as a report words them.
#pragma once

#include "analyzers/rule.hpp"

namespace gputrace {

using Members = std::vector<const Member*>;

Processes processes_of(const Members& members);
// "ranks 0, 2-3"; or "cuda:0-1" if one process holds them all.
std::string names_of(const Members& members);
// "the 4-rank communicator created at train.py:13"
std::string communicator_name(const Diagnosis& diagnosis, const Communicator& communicator);
// The first three cells of a row: ranks, hosts and GPUs.
std::vector<std::string> rank_cells(const Members& members);

// "ranks 0, 2 wait at train.py:33 for all_reduce(sum) of 10 x float32 (collective 13 on ...)"
std::string describe(const Diagnosis& diagnosis, const Wait& wait);
Processes waiters_of(const Wait& wait);

// The process's latest call that has a place in its own code.
const Event* last_call(const Process& process);

// Everything that waits, directly or through other waits, for these processes. Marks the waiters as accounted for.
std::vector<const Wait*> claim_waits_on(Diagnosis& diagnosis, const Processes& causes);
void add_waits(const Diagnosis& diagnosis, const std::vector<const Wait*>& waits, Finding& finding);

// The NCCL variables that bear on the transport.
std::vector<std::string> transport_settings(const Process& process);

}  // namespace gputrace
