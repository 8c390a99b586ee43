// From a seed to a job whose truth is known.
#pragma once

#include "tests/accuracy/generator/plan.hpp"

namespace accuracy {

// Throws std::logic_error if a job that should be healthy does not run to its end.
Plan generate(uint64_t seed, Medium medium);

}  // namespace accuracy
