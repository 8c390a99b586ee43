// Why a rank makes another call than the others do, as far as its own stack, source and exceptions tell.
#pragma once

#include "analyzers/blame/paths.hpp"
#include "analyzers/model/gathering.hpp"

namespace gputrace {

// Whether the path is in a `finally`, an `__exit__`, or a handler that ends by raising or exiting.
bool is_tidying_up(const Path& path);

// The exception that the process was handling at that call, if it was raised in the present step.
const Exception* exception_in_flight(const Process& process, const Operation& operation);

// An exception that will end the program or its loop, but is held up because the process is still in a `finally`, an
// `__exit__` or a handler.
const Exception* held_up_exception(Locator& locator, const Process& process);

// Exceptions that the process has caught more often than the other, and whose handler leaves out collectives.
const CaughtExceptions* skipping_exceptions(Locator& locator, const Process& process, const Process& other);

// For the functions below, both parties must have an operation.

// A condition on the rank that has led the party to a line which the other has never run.
std::optional<Frame> rank_condition(Locator& locator, const Gathering::Party& party, const Gathering::Party& other);

// A loop in which both made their last call together, and in which the party goes on after the other has left it.
struct LongerLoop {
  Frame head;
  bool has_steps;  // It is the loop over the job's training steps.
};
std::optional<LongerLoop> longer_loop(Locator& locator, const Gathering::Party& party, const Gathering::Party& other);

// The steps that the process had done when it made the call.
std::optional<uint64_t> step_of(const Process& process, Site site, int64_t time_ns);

}  // namespace gputrace
