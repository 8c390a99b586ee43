// Whether a failure came from asking for a device that is not there.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

struct BadOrdinal {
  int ordinal;
  std::string evidence;
};

std::optional<BadOrdinal> bad_ordinal(const Failing& failing);

}  // namespace gputrace
