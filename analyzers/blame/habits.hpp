// Training is a loop, so a rank's earlier steps show what it was meant to call next.
#pragma once

#include "analyzers/model/gathering.hpp"

namespace gputrace {

// How far the collectives and transfers that led up to one call repeat an earlier stretch of its thread's.
struct Habit {
  size_t length = 0;       // In calls, including that one. Zero if the rank never made that call before.
  bool is_steady = false;  // The rank has not strayed since its loop began, or as far back as is remembered.
  int64_t since_ns = 0;    // When the rank made the last call before the repeated stretch; zero if there was none.

  // The call that preceded this one in the earlier stretch, if a different call preceded it this time.
  const Member* omitted_on = nullptr;
  const Operation* omitted = nullptr;
};

// The party must have an operation.
Habit habit_of(const Gathering::Party& party);

// When the process last called any collective or transfer before that time; zero if it never did.
int64_t previous_operation_ns(const Process& process, int64_t before_ns);

}  // namespace gputrace
