// Reads files that may have been gzipped, as traces often are before they are sent to someone.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace gputrace {

bool is_gzipped(int file);

// As much of the file's content as fits, whether or not it is gzipped.
std::string_view read_content_start(int file, std::span<char> buffer);

// Returns a new file in memory that holds the content. One that is cut off gives what there is.
// Throws InputError if it is damaged, or longer than `room`.
int gunzip(const std::string& path, int file, uint64_t room);

}  // namespace gputrace
