// The figures in frameworks' messages about a lack of GPU memory.
#pragma once

#include "analyzers/model/failures.hpp"

namespace gputrace {

MemoryAccount memory_account_in(std::string_view message);
// Only those figures and the words that mark them, without the rest of the message.
std::string memory_figures_in(std::string_view message);

}  // namespace gputrace
