// The part of wrong-device-operand where a framework refuses before it calls CUDA.
#pragma once

#include "analyzers/rule.hpp"

namespace gputrace {

void check_framework_operands(Diagnosis& diagnosis, const OpenIncident& open);

}  // namespace gputrace
