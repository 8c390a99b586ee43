// A text file as a stream of lines, in constant memory.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

namespace gputrace {

// The file may be gzipped, or in UTF-16; "-" is standard input. Colour codes are removed, and what a progress bar
// overwrote is a line of its own with the same number. Returns false if a gzipped file is cut off or damaged, after
// giving what there is. Throws InputError.
bool read_lines(const std::string& path, const std::function<void(uint64_t number, std::string_view line)>& use,
                const std::function<void(uint64_t bytes)>& progress);

}  // namespace gputrace
