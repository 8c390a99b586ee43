// The figures in frameworks' messages about a lack of GPU memory.
#pragma once

#include "analyzers/model/failures.hpp"

namespace gputrace {

MemoryAccount memory_account_in(std::string_view message);
// Those figures with the words that mark them, and nothing else of the message.
std::string memory_figures_in(std::string_view message);

}  // namespace gputrace
