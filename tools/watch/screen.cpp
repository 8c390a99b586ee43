#include "tools/watch/screen.hpp"

#include <fmt/core.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <numeric>

#include "tools/report/terminal.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kEllipsis = "..";
constexpr size_t kColumnGap = 2;
constexpr size_t kNarrowestCut = kEllipsis.size() + 2;

// Where each UTF-8 character starts.
std::vector<size_t> character_starts(std::string_view text) {
  std::vector<size_t> starts;
  for (size_t at = 0; at < text.size(); ++at) {
    if ((text[at] & 0xc0) != 0x80) starts.push_back(at);
  }
  return starts;
}

// The middle goes, since cells end in what changes: a line's number, or how long a wait has lasted.
std::string shortened(const std::string& cell, size_t width) {
  const std::vector<size_t> starts = character_starts(cell);
  if (starts.size() <= width) return cell;
  const size_t kept = width - kEllipsis.size();
  const size_t tail = std::max<size_t>(kept / 3, std::min<size_t>(kept / 2, 5));
  return fmt::format("{}{}{}", cell.substr(0, starts[kept - tail]), kEllipsis,
                     cell.substr(starts[starts.size() - tail]));
}

// Takes from the widest column until the table fits.
void narrow(Rows& table, size_t columns) {
  std::vector<size_t> widths(table.front().size());
  for (auto& row : table) {
    for (size_t column = 0; column < row.size(); ++column) {
      row[column] = printable(row[column]);
      widths[column] = std::max(widths[column], character_starts(row[column]).size());
    }
  }
  for (size_t total = std::reduce(widths.begin(), widths.end(), kColumnGap * (widths.size() - 1)); total > columns;
       --total) {
    size_t& widest = *std::ranges::max_element(widths);
    if (widest > kNarrowestCut) --widest;
  }
  for (auto& row : table) std::ranges::transform(row, widths, row.begin(), shortened);
}

size_t lines_taken(std::string_view text, size_t columns) {
  size_t lines = 0;
  while (!text.empty())
    lines += (std::max<size_t>(character_starts(take_until(text, '\n')).size(), 1) - 1) / columns + 1;
  return lines;
}

}  // namespace

ScreenSize size_of_terminal(int descriptor) {
  winsize size{};
  const bool is_known = ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col != 0 && size.ws_row != 0;
  return is_known ? ScreenSize{size.ws_col, size.ws_row} : ScreenSize{};
}

std::string screen_text(std::string_view news, Rows table, ScreenSize size) {
  // One line is for the cursor, and one for the count of rows that are left out.
  const size_t taken = lines_taken(news, size.columns) + 2;
  const size_t room = std::max(size.lines, taken + 2) - taken;
  const size_t left_out = table.size() - std::min(table.size(), room);
  table.resize(table.size() - left_out);
  narrow(table, size.columns);
  return fmt::format("{}{}{}", news, table_text(table, ""),
                     left_out != 0 ? fmt::format("and {} more\n", left_out) : "");
}

}  // namespace gputrace
