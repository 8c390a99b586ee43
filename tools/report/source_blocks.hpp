// The loops, branches and handlers of a source file, by its indentation. Exact for Python, and good for tidy C++.
#pragma once

#include <istream>
#include <span>
#include <vector>

#include "tracer/values/source_block.hpp"

namespace gputrace {

std::vector<SourceBlock> read_blocks(std::istream& source, bool is_python);

// Those that hold the line, innermost first, up to and with its function.
std::vector<SourceBlock> blocks_holding(std::span<const SourceBlock> blocks, int line);

}  // namespace gputrace
