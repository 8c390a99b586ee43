#include "tools/run/tether.hpp"

#include <sys/mman.h>

#include <csignal>
#include <new>
#include <system_error>

#include "tracer/inspect/process_status.hpp"

namespace gputrace {
namespace {

char state_of(int pid) { return process_status(pid).value_or(ProcessStatus{}).state; }

}  // namespace

bool is_stopped(int pid) {
  const char state = state_of(pid);
  return state == 'T' || state == 't';
}

Tether& Tether::create() {
  void* memory = mmap(nullptr, sizeof(Tether), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "cannot map memory");
  return *new (memory) Tether;
}

void Tether::tie(ProcessId job, int group_witness) {
  wrapper_ = ProcessId::of(getpid());
  job_ = job;
  group_witness_ = group_witness;
  is_tied_ = true;
}

void Tether::keep_in_step() {
  const uint64_t turn = turn_;
  // Act only if a signal has stopped the wrapper. A debugger's stop must not affect the job.
  if (!is_tied_ || state_of(wrapper_.pid) != 'T') return;
  if (is_stopped(job_.pid)) {
    turn_of_job_stop_ = turn;
    disagreement_.reset();
    return;
  }
  // A scheduler stops or continues one process after another, so the two may differ for a moment.
  if (!disagreement_ || disagreement_->turn != turn) disagreement_ = {turn, Clock::now()};
  if (Clock::now() - disagreement_->since < kLookPeriod) return;
  disagreement_.reset();
  settle_disagreement(turn);
}

void Tether::settle_disagreement(uint64_t turn) {
  const int group = getpgid(wrapper_.pid);
  const bool group_was_stopped = is_stopped(group_witness_);
  const bool job_was_stopped = turn_of_job_stop_ == turn || (group_was_stopped && getpgid(job_.pid) == group);
  if (job_was_stopped || !job_.is_alive()) return wrapper_.signal(SIGCONT);
  // If the whole group was stopped and the job has left it, the job would have escaped without the wrapper too, unless
  // the wrapper leads the group.
  if (group_was_stopped && group != wrapper_.pid) return;
  stopped_by_witness_ = true;
  job_.signal(SIGSTOP);
}

void Tether::end_job() const {
  if (is_tied_ && !wrapper_has_crashed_) job_.signal(SIGKILL);
}

}  // namespace gputrace
