#include "shim/base/fork_gate.hpp"

#include "shim/base/lock.hpp"

namespace gputrace::shim {
namespace {

std::atomic<int> walkers;
std::atomic<int> forkers;
// A thread that is already inside, on either side, is not held up again.
[[gnu::tls_model("initial-exec")]] constinit thread_local int own_walks = 0;
[[gnu::tls_model("initial-exec")]] constinit thread_local int own_forks = 0;

}  // namespace

NoFork::NoFork() {
  const bool is_inside = own_walks++ != 0 || own_forks != 0;
  ++walkers;
  for (int naps = 0; !is_inside && forkers != 0 && naps < kMostNaps; ++naps) {
    --walkers;
    nap();
    ++walkers;
  }
}

NoFork::~NoFork() {
  --walkers;
  --own_walks;
}

void close_fork_gate() {
  ++own_forks;
  ++forkers;
  for (int naps = 0; walkers > own_walks && naps < kMostNaps; ++naps) nap();
}

void open_fork_gate_in_parent() {
  --forkers;
  --own_forks;
}

void open_fork_gate_in_child() {
  walkers = own_walks;
  forkers = --own_forks;
}

}  // namespace gputrace::shim
