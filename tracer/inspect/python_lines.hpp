// Decodes the tables in which CPython keeps the line of each instruction.
#pragma once

#include <string_view>

namespace gputrace {

// `offset` is the instruction's, in bytes.
int python_line(int minor, std::string_view table, int first_line, int offset);

}  // namespace gputrace
