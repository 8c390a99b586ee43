// Accounts for all of a process's time as work on the host, a pause, or a wait.
//
// There is one clock for all threads that drive a GPU, since PyTorch's main thread rests while its autograd thread
// launches. A thread consults it at its first call after every 100 microseconds, so most calls only compare two
// numbers.
#pragma once

#include "shim/recording/step_times.hpp"

namespace gputrace::shim {

// All events here are the job's own, and not NCCL's.
void clock_due_call(const wire::Event& event);
void clock_finished_call(const wire::Event& event);
void clock_finished_launch(const wire::Event& event);

// For a launch, a graph's launch or a collective.
[[gnu::always_inline]] inline void clock_work(const wire::Event& event) {
  if (event.begin >= this_thread.clock_due) [[unlikely]]
    clock_due_call(event);
  this_thread.last_clocked_site = event.site;
  this_thread.last_work_ticks = event.begin;
}

// For any other call, once it is opened.
void clock_call(const wire::Event& event);
// From now until the GPU is seen to have nothing left, waits may be for other ranks.
void note_collective_in_flight();
// A poll of that stream or event has found its work unfinished.
void clock_unfinished_poll(uint64_t handle);

void begin_collection();
// `site` is called only if the garbage collection was long.
void end_collection(wire::Site (*site)());

// A step of that kind has ended, and `step` is the number of those that have. With `is_new`, the count starts afresh.
void clock_step(StepBasis basis, uint64_t step, bool is_new, uint64_t now);
// Steps that are shorter than a millisecond are timed several at once.
extern std::atomic<uint64_t> next_step_due;

}  // namespace gputrace::shim
