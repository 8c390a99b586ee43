// Communicators from the lines that NCCL prints with NCCL_DEBUG_SUBSYS=COLL.
#pragma once

#include "analyzers/sources/logs/people.hpp"

namespace gputrace {

struct LoggedMember {
  Member member;
  const Said* last;  // Its last collective.
};

// For each of the people. Those are left out whose lines cannot be paired with the others' for certain.
std::vector<std::vector<LoggedMember>> logged_members(const People& people);

}  // namespace gputrace
