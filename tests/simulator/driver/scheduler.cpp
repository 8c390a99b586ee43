// Runs queued work. A kernel starts a little after its launch, so that a GPU is behind its host, as a real one is.
// The lag costs a job no time: a host that waits lets the GPU catch up, in the waiting thread. A background thread
// runs the work that nobody waits for.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "driver/streams.h"

namespace sim {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kLongestRest = 1000;  // In idle rounds.
// A host that launches in a tight loop gets no further ahead than this, which bounds the queue's memory.
constexpr size_t kMostLateLaunches = 1024;

auto& busy_streams = immortal<std::set<CUstream>>();
Clock::time_point caught_up;
size_t launches_since_catching_up = 0;
bool work_is_running = false;  // Some work has started and not finished, in contrast to not being due yet.
CUcontext running_context = nullptr;
bool background_thread_exists = false;

bool all_passed(const std::vector<Ticket>& tickets) { return std::ranges::all_of(tickets, passed); }

// True when the work is over. After a fault nothing more runs in that context.
bool attempt(CUcontext context, const Work& work) {
  if (!work || context->fault != CUDA_SUCCESS) return true;
  running_context = context;
  const CUresult result = work();
  if (result == CUDA_ERROR_NOT_READY) {
    work_is_running = true;
    return false;
  }
  context->fault = result;
  return true;
}

bool is_due(const QueuedWork& work) {
  if (work.launched <= caught_up) return true;
  return Clock::now() - work.launched >= std::chrono::milliseconds(machine().gpu_lag_milliseconds);
}

bool advance(CUstream stream) {
  bool advanced = false;
  while (!stream->queue.empty()) {
    const QueuedWork& next = stream->queue.front();
    if (!is_due(next) || !all_passed(next.after) || !attempt(stream->context, next.work)) break;
    *next.done = true;
    stream->queue.pop_front();
    advanced = true;
  }
  return advanced;
}

bool advance_all() {
  work_is_running = false;
  bool advanced = false;
  for (bool again = true; again; advanced |= again) {
    again = false;
    for (CUstream stream : busy_streams) again |= advance(stream);
    std::erase_if(busy_streams, [](CUstream stream) { return stream->queue.empty(); });
  }
  return advanced;
}

// Short at first, for latency; long later, so that a hung job leaves the CPU to others.
void rest_unlocked(int idle_rounds) {
  driver_lock.unlock();
  usleep(std::min(50 + 10 * std::min(idle_rounds, kLongestRest), 2000));
  driver_lock.lock();
}

void run_in_background() {
  constexpr int kIdleRoundsBeforeLeaving = 200;
  const std::lock_guard hold(driver_lock);
  for (int idle_rounds = 0; !busy_streams.empty() || idle_rounds < kIdleRoundsBeforeLeaving;) {
    rest_unlocked(work_is_running ? idle_rounds : kLongestRest);
    idle_rounds = advance_all() ? 0 : std::min(idle_rounds + 1, kIdleRoundsBeforeLeaving);
  }
  background_thread_exists = false;
}

void start_background_thread() {
  if (background_thread_exists) return;
  background_thread_exists = true;
  // The program's signals must go to its own threads.
  sigset_t all;
  sigset_t original;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &original);
  std::thread(run_in_background).detach();
  pthread_sigmask(SIG_SETMASK, &original, nullptr);
}

void add_to_queue(CUstream stream, std::vector<Ticket> after, Work work, Clock::time_point launched) {
  stream->queue.push_back({std::move(after), std::move(work), std::make_shared<bool>(false), launched});
  busy_streams.insert(stream);
  start_background_thread();
}

}  // namespace

std::vector<Ticket> predecessors(CUstream stream) {
  std::vector<Ticket> tickets;
  for (CUstream other : busy_streams) {
    const bool implicit = other->context == stream->context && (stream->is_legacy() || other->is_legacy()) &&
                          stream->is_blocking() && other->is_blocking();
    if (other == stream || implicit) tickets.push_back(other->queue.back().done);
  }
  return tickets;
}

Ticket enqueue(CUstream stream, Work work, const Ticket& after) {
  std::vector<Ticket> tickets = predecessors(stream);
  if (!passed(after)) tickets.push_back(after);
  if (tickets.empty() && attempt(stream->context, work)) return nullptr;
  add_to_queue(stream, std::move(tickets), std::move(work), {});
  return stream->queue.back().done;
}

void enqueue_late(CUstream stream, Work work) {
  if (machine().gpu_lag_milliseconds == 0) {
    enqueue(stream, std::move(work));
    return;
  }
  if (++launches_since_catching_up > kMostLateLaunches) catch_up();
  add_to_queue(stream, predecessors(stream), std::move(work), Clock::now());
}

void catch_up() {
  caught_up = Clock::now();
  launches_since_catching_up = 0;
  advance_all();
}

void drop_work_of(CUcontext context) {
  for (CUstream stream : busy_streams) {
    if (stream->context != context) continue;
    for (const QueuedWork& queued : stream->queue) *queued.done = true;
    stream->queue.clear();
  }
  std::erase_if(busy_streams, [](CUstream stream) { return stream->queue.empty(); });
}

CUcontext context_of_running_work() { return running_context; }

CUresult poll(CUcontext context, const std::vector<Ticket>& tickets) {
  if (!all_passed(tickets)) advance_all();
  if (context->fault != CUDA_SUCCESS) {
    context->fault_noticed = true;
    return fail(context->fault);
  }
  return all_passed(tickets) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult wait_for(CUcontext context, const std::vector<Ticket>& tickets) {
  if (!all_passed(tickets)) catch_up();
  for (int round = 0;; round = std::min(round + 1, kLongestRest)) {
    if (const CUresult result = poll(context, tickets); result != CUDA_ERROR_NOT_READY) return result;
    rest_unlocked(round);
  }
}

CUresult wait_for_context(CUcontext context) {
  std::vector<Ticket> tickets;
  for (CUstream stream : busy_streams) {
    if (stream->context == context) tickets.push_back(stream->queue.back().done);
  }
  return wait_for(context, tickets);
}

}  // namespace sim
