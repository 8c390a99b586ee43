// A plan as the script that its ranks seem to run.
#pragma once

#include <map>

#include "tests/accuracy/generator/plan.hpp"

namespace accuracy {

using Lines = std::map<std::string, int>;

// A line for each label.
Lines lines_of(const Plan& plan);

}  // namespace accuracy
