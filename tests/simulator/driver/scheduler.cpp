// Runs queued work. Whatever can finish at once does so in the calling thread, which keeps simple programs
// deterministic and single-threaded. A background thread retries the rest.
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "driver/streams.h"

namespace sim {
namespace {

auto& busy_streams = immortal<std::set<CUstream>>();
CUcontext running_context = nullptr;
bool background_thread_exists = false;

bool all_passed(const std::vector<Ticket>& tickets) { return std::ranges::all_of(tickets, passed); }

// True when the work is over. After a fault nothing more runs in that context.
bool attempt(CUcontext context, const Work& work) {
  if (!work || context->fault != CUDA_SUCCESS) return true;
  running_context = context;
  const CUresult result = work();
  if (result == CUDA_ERROR_NOT_READY) return false;
  context->fault = result;
  return true;
}

bool advance(CUstream stream) {
  bool advanced = false;
  while (!stream->queue.empty()) {
    const QueuedWork& next = stream->queue.front();
    if (!all_passed(next.after) || !attempt(stream->context, next.work)) break;
    *next.done = true;
    stream->queue.pop_front();
    advanced = true;
  }
  return advanced;
}

bool advance_all() {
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
  usleep(std::min(50 + 10 * std::min(idle_rounds, 1000), 2000));
  driver_lock.lock();
}

void run_in_background() {
  constexpr int kIdleRoundsBeforeLeaving = 200;
  const std::lock_guard hold(driver_lock);
  for (int idle_rounds = 0; !busy_streams.empty() || idle_rounds < kIdleRoundsBeforeLeaving;) {
    rest_unlocked(idle_rounds);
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
  stream->queue.push_back({std::move(tickets), std::move(work), std::make_shared<bool>(false)});
  busy_streams.insert(stream);
  start_background_thread();
  return stream->queue.back().done;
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
  for (int round = 0;; round = std::min(round + 1, 1000)) {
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
