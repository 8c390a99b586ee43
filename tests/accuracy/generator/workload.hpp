// Healthy training jobs, as frameworks lay them out.
#pragma once

#include "tests/accuracy/generator/dice.hpp"
#include "tests/accuracy/generator/plan.hpp"

namespace accuracy {

// What the fault to come asks of the job.
struct Needs {
  bool transfers = false;
  bool no_host_barrier = false;
  bool no_recovery = false;
};

Plan make_workload(Medium medium, Needs needs, Dice& dice);

}  // namespace accuracy
