// Numbers, lists and names as a report words them.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <initializer_list>
#include <string>
#include <utility>
#include <vector>

namespace gputrace {

// Whether the text holds any of these lower-case words, in any case.
bool mentions(std::string_view text, std::initializer_list<std::string_view> words);
// Whether a source line uses this identifier.
bool uses_name(std::string_view line, std::string_view name);

std::string join(const std::vector<std::string>& parts, std::string_view separator = ", ", size_t most = 16);
// "0, 2-3". A long list ends in a count.
std::string ranges(std::vector<int> numbers);
// "1 launch", "3 launches"
std::string counted(uint64_t count, std::string_view singular, std::string_view plural = "");
// "70,000"
std::string with_commas(uint64_t number);
std::string byte_size(uint64_t bytes);
std::string duration(int64_t nanoseconds);
// "0.42 ms", "153 ms", "1.27 s"
std::string fine_duration(double nanoseconds);
// 0.934 gives "93 %".
std::string percent(double share);
// The first line, cut to a width.
std::string first_line(std::string_view text, size_t most = 200);
std::string signal_name(int signal);
// 13000 gives "13.0".
std::string cuda_version(int version);
std::string nccl_version(int version);

}  // namespace gputrace
