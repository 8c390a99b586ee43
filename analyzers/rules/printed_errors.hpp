// Most rules start from a failed call. A log has only the error's words, which give the kind of fault and no more.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

// The named rule's findings about the processes that left no trace.
Findings printed_errors(const Analysis& analysis, std::string_view rule);

}  // namespace gputrace
