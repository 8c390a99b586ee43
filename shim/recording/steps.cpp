#include "shim/recording/steps.hpp"

#include "tracer/format/hash.hpp"

namespace gputrace::shim {

PER_TRACE(std::atomic<Stage>, training_stage);

namespace {

constexpr uint32_t kMostLoops = 1024;

struct Steps {
  std::atomic<wire::Passes*> passes[2];
  std::atomic<bool> has_new_gradients;
  WordMap<wire::Loop*, size_t{2} * kMostLoops> loops;
  std::atomic<uint32_t> loop_count;
  // The loop whose passes are timed as steps. Null if the steps are those of training.
  std::atomic<wire::Loop*> timed_loop;
};
PER_TRACE(Steps, steps);

wire::Passes* passes_of(wire::PassKind kind) {
  std::atomic<wire::Passes*>& known = steps.passes[static_cast<size_t>(kind)];
  if (known == nullptr) known = session.writer.find<wire::Passes>(session.writer.try_define(wire::Passes{{}, kind}));
  return known;
}

void count_pass(wire::PassKind kind, wire::Site site, uint64_t now) {
  wire::Passes* passes = passes_of(kind);
  if (passes == nullptr) return;
  const uint64_t count = load_acquire(passes->count);
  store_release(passes->site.native, site.native);
  store_release(passes->site.python, site.python);
  store_release(passes->began[count % wire::kTimedPasses], now);
  store_release(passes->count, count + 1);
  const StepBasis basis = kind == wire::PassKind::kOptimizer ? StepBasis::kOptimizer : StepBasis::kBackward;
  if (basis < step_basis()) return;
  steps.timed_loop.store(nullptr, kRelaxed);
  clock_step(basis, count + 1, false, now);
}

// Whether the loop can be the job's main one. After a training step has been captured into a graph, steps show only as
// passes of the loop that launches the graph.
bool is_after_training(const wire::Loop& loop) {
  wire::Passes* backward = steps.passes[static_cast<size_t>(wire::PassKind::kBackward)];
  const uint64_t count = backward != nullptr ? load_acquire(backward->count) : 0;
  return count == 0 || (load_acquire(backward->was_captured) != 0 &&
                        loop.first_ticks > load_acquire(backward->began[(count - 1) % wire::kTimedPasses]));
}

// True sixteen times each time that the count doubles. The timed loop may be another thread's, and reading it often
// would slow both threads down.
bool is_due_for_comparison(uint64_t returns) {
  if (returns % 16 != 0) [[likely]]
    return returns < 16;
  return (returns & (std::max<uint64_t>(std::bit_floor(returns) / 16, 1) - 1)) == 0;
}

[[gnu::noinline]] void time_loop_if_main(wire::Loop& loop, uint64_t now) {
  const wire::Loop* rival = steps.timed_loop;
  const bool is_outer = rival != nullptr && wire::depth_of(loop) < wire::depth_of(*rival);
  const double share_needed = is_outer ? wire::kMostOfTheWork : 1 / wire::kMostOfTheWork;
  if ((rival != nullptr && wire::work_in(loop) < wire::work_in(*rival) * share_needed) || !is_after_training(loop))
    return;
  steps.timed_loop = &loop;
  clock_step(StepBasis::kLoop, training_steps() + loop.returns, true, now);
}

[[gnu::noinline]] wire::Loop* find_loop(wire::Site head, bool is_one_call, uint64_t now) {
  const uint64_t key = mix(wire::order_of(head), uint64_t{2} * this_thread.id + (is_one_call ? 1 : 0));
  if (wire::Loop* known = steps.loops.find(key)) return known;
  // A late definition is overwritten in time, so a lasting record must not refer to one.
  if (steps.loop_count.load(kRelaxed) >= kMostLoops || wire::is_late(head.python) || wire::is_late(head.native))
    return nullptr;
  ++steps.loop_count;
  const wire::Loop loop{{}, head, this_thread.id, is_one_call, 0, now, now, this_thread.work_count};
  // The padding keeps the loops of two threads, which change at every pass, out of one cache line.
  static constexpr char kPadding[64]{};
  auto* made = session.writer.find<wire::Loop>(session.writer.try_define(loop, {kPadding, sizeof kPadding}));
  steps.loops.set(key, made);
  return made;
}

}  // namespace

void change_stage(wire::Site site, uint64_t now) {
  const Stage stage = this_thread.stage;
  // A thread that prefetches batches says nothing about where the training is.
  const bool trains = this_thread.calls_backward || this_thread.id == session.writer.header().identity.pid;
  const bool is_bystander = stage != Stage::kBackward && stage != Stage::kOptimizer && !trains;
  if (is_bystander || training_stage.exchange(stage) == stage) return;
  if (stage == Stage::kBackward) {
    steps.has_new_gradients = true;
    count_pass(wire::PassKind::kBackward, site, now);
  } else if (stage == Stage::kOptimizer && steps.has_new_gradients.exchange(false)) {
    count_pass(wire::PassKind::kOptimizer, site, now);
  }
}

[[gnu::hot]] void count_return(wire::Site head, bool is_one_call, uint64_t now) {
  wire::Loop* loop = this_thread.last_loop;
  if (loop == nullptr || std::bit_cast<uint64_t>(loop->head) != std::bit_cast<uint64_t>(head) ||
      loop->is_one_call != is_one_call) [[unlikely]]
    loop = this_thread.last_loop = find_loop(head, is_one_call, now);
  if (loop == nullptr) return;
  ++loop->returns;
  loop->last_ticks = now;
  loop->last_work = this_thread.work_count;
  if (loop == steps.timed_loop.load(kRelaxed)) {
    if (now >= next_step_due.load(kRelaxed)) clock_step(StepBasis::kLoop, training_steps() + loop->returns, false, now);
  } else if (loop->returns >= 2 && is_due_for_comparison(loop->returns)) {
    time_loop_if_main(*loop, now);
  }
}

void note_captured_work() {
  if (this_thread.stage != Stage::kBackward) return;
  if (wire::Passes* passes = passes_of(wire::PassKind::kBackward)) store_release(passes->was_captured, 1);
}

uint64_t present_step() {
  wire::Loop* loop = steps.timed_loop;
  return training_steps() + (loop != nullptr ? load_acquire(loop->returns) : 0);
}

uint64_t training_steps() {
  wire::Passes* passes = steps.passes[static_cast<size_t>(wire::PassKind::kOptimizer)];
  if (passes == nullptr) passes = steps.passes[static_cast<size_t>(wire::PassKind::kBackward)];
  return passes != nullptr ? load_acquire(passes->count) : 0;
}

}  // namespace gputrace::shim
