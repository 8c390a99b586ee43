// Everything that the commands do with traces once they have found them.
#pragma once

#include "tools/report/selection.hpp"

namespace gputrace::fuzz {

// Whether it claims so many ranks that a report would be slow.
bool is_too_large(const Trace& trace);

// Diagnoses and renders the run, and aborts if text from it could act on a terminal or break the JSON.
void check_reports(Selection selection);

// Likewise for logs or dumps: one for each of the input's parts between "\n@@\n".
void check_untraced(std::string_view input, std::vector<std::string> Selection::*kind);

// Puts the bytes in a file that lives in memory, and returns its path. The next call replaces them.
std::string as_file(std::string_view bytes);

}  // namespace gputrace::fuzz
