// Runs the analysis on a job's evidence. Nothing else here calls it.
#pragma once

#include "tests/accuracy/plan_json.hpp"

namespace accuracy {

// The fields that scoring.py reads. Culprits are indices of the plan's processes.
Json verdict_json(const Plan& plan, const History& history, uint64_t seed);

}  // namespace accuracy
