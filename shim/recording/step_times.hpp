// Keeps the time of each step, and totals by call site. All but the last two functions require the step clock to be
// held.
#pragma once

#include "shim/recording/session.hpp"
#include "tracer/format/profile.hpp"

namespace gputrace::shim {

// Adds a stretch of time to the open step. Returns its total, or zero during the warm-up or if there is no room.
wire::Id add_time(TimeUse use, wire::Site site, wire::Site before, uint64_t ticks, bool gpu_was_idle);
// Notes that the GPU ran out of work at some point during those ticks. A total of zero stands for closely spaced calls.
void add_outlasting(wire::Id total, uint64_t ticks);

// Forgets all steps so far, and begins the step with the given number.
void restart_steps(StepBasis basis, uint64_t step);
// Ends the open step and any skipped ones, and begins the step with the given number.
void advance_to_step(uint64_t step, uint64_t now);

struct StepPosition {
  uint32_t era;
  uint64_t step;
  bool is_warm;
};
StepPosition position_of(uint64_t step);
StepBasis step_basis();

}  // namespace gputrace::shim
