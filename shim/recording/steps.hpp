// Counts a job's steps: its backward passes, its optimizer's steps, and the passes of any loop that keeps a GPU busy.
#pragma once

#include "shim/recording/step_clock.hpp"

namespace gputrace::shim {

extern std::atomic<Stage> training_stage;

void change_stage(wire::Site site, uint64_t now);
void count_return(wire::Site head, bool is_one_call, uint64_t now);

// For each launch or collective that the job itself makes, right after its site has been read.
[[gnu::always_inline]] inline void count_work(const wire::Event& event) {
  const wire::Site site = event.site;
  const uint64_t now = event.begin;
  clock_work(event);
  if (this_thread.stage != training_stage.load(kRelaxed)) [[unlikely]]
    change_stage(site, now);
  if (this_thread.stage != Stage::kOther) return;
  ++this_thread.work_count;
  const uint64_t order = wire::order_of(site);
  const wire::Site before = std::exchange(this_thread.last_work_site, site);
  if (order <= std::exchange(this_thread.last_work_order, order))
    count_return(site, wire::is_same_call(site, before), now);
}

// The same for work that goes into a graph.
void note_captured_work();

// The step that the process is at, of whatever kind its steps are.
uint64_t present_step();

// The optimizer's steps so far, or without any the backward passes.
uint64_t training_steps();

}  // namespace gputrace::shim
