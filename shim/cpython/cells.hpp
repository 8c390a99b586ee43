// The text of recent notebook cells, which is in no file. Only lines that a recorded frame is on reach the trace.
#pragma once

#include <string_view>

namespace gputrace::shim {

// Ignores code that is not a cell.
void remember_cell(std::string_view file, std::string_view text);
std::string_view cell_text(std::string_view file);
std::string_view cell_line(std::string_view file, int line);

}  // namespace gputrace::shim
