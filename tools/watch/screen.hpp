// Fits what `gputrace watch` shows into a terminal.
#pragma once

#include <string>
#include <vector>

namespace gputrace {

using Rows = std::vector<std::vector<std::string>>;

struct ScreenSize {
  size_t columns = 80;
  size_t lines = 24;
};

ScreenSize size_of_terminal(int descriptor);

// The news, and below it the table. What does not fit is cut from the table, never from the news.
std::string screen_text(std::string_view news, Rows table, ScreenSize size);

}  // namespace gputrace
