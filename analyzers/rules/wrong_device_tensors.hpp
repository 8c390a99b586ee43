// The part of wrong-device-operand where a framework refuses before it calls CUDA.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

void check_framework_operands(const Analysis& analysis, const Failing& failing, Findings& found);

}  // namespace gputrace
