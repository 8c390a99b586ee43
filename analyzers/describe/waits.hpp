// Waits as a report words them.
#pragma once

#include "analyzers/describe/ranks.hpp"
#include "analyzers/model/gathering.hpp"

namespace gputrace {

Processes processes_of(const std::vector<Waiter>& waiters);
int64_t longest_wait(const std::vector<Waiter>& waiters);

// The first waiter's own party in the gathering, or else any party.
const Gathering::Party& leading_party(const Gathering& gathering);

// "all_reduce(sum) of 10 x float32", "the creation of a communicator", "all_gather_object (in Gloo or the store)"
std::string subject_of(const Gathering& gathering);

// "ranks 0, 2 have waited 7 s at train.py:33 for rank 1 to join all_reduce(sum) of 10 x float32, collective 13 on ..."
std::string describe(Locator& locator, const Gathering& gathering);

}  // namespace gputrace
