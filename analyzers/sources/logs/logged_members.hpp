// Communicators from the lines that NCCL prints with NCCL_DEBUG_SUBSYS=COLL.
#pragma once

#include "analyzers/sources/logs/people.hpp"

namespace gputrace {

struct LoggedMember {
  Member member;
  const Said* last;  // Its last collective.
};

// The members of each person, except those whose lines cannot be paired with the other ranks' for certain.
std::vector<std::vector<LoggedMember>> logged_members(const People& people);

}  // namespace gputrace
