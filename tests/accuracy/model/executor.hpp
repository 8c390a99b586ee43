// Runs a plan on imaginary hosts and GPUs, with NCCL, watchdogs, launchers and a scheduler.
#pragma once

#include "tests/accuracy/model/history.hpp"

namespace accuracy {

// The history points into the plan.
History execute(const Plan& plan);

}  // namespace accuracy
