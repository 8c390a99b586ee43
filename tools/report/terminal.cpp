#include "tools/report/terminal.hpp"

#include <unistd.h>

#include <algorithm>

#include "analyzers/describe/words.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

// Controls, line separators, marks that reorder text, and characters that hide it. Joiners stay: scripts need them.
bool acts_or_hides(uint32_t point) {
  constexpr std::pair<uint32_t, uint32_t> kRanges[] = {
      {0, 0x1f},        {0x7f, 0x9f},     {0x61c, 0x61c},   {0x200b, 0x200b}, {0x200e, 0x200f},
      {0x2028, 0x202e}, {0x2060, 0x206f}, {0xfeff, 0xfeff}, {0xfff9, 0xfffb}, {0xe0000, 0xe007f}};
  if (point >= ' ' && point <= '~') return false;
  return std::any_of(std::begin(kRanges), std::end(kRanges),
                     [&](const auto& range) { return point >= range.first && point <= range.second; });
}

// The length of the printable UTF-8 character that starts the text, or zero.
size_t printable_length(std::string_view text) {
  const auto lead = static_cast<uint8_t>(text[0]);
  const size_t length = lead < 0x80 ? 1 : lead < 0xc2 ? 0 : lead < 0xe0 ? 2 : lead < 0xf0 ? 3 : lead < 0xf5 ? 4 : 0;
  if (length == 0 || length > text.size()) return 0;
  uint32_t point = length == 1 ? lead : lead & (0x7f >> length);
  for (size_t i = 1; i < length; ++i) {
    if ((text[i] & 0xc0) != 0x80) return 0;
    point = point << 6 | (text[i] & 0x3f);
  }
  const bool overlong = (length == 3 && point < 0x800) || (length == 4 && point < 0x10000);
  return overlong || acts_or_hides(point) || (point >= 0xd800 && point < 0xe000) || point > 0x10ffff ? 0 : length;
}

size_t width(std::string_view text) {
  return std::count_if(text.begin(), text.end(), [](char byte) { return (byte & 0xc0) != 0x80; });
}

std::string formatted_time(int64_t nanoseconds, const char* pattern, tm* (*convert)(const time_t*, tm*)) {
  const time_t seconds = nanoseconds / 1'000'000'000;
  tm parts{};
  char text[64];
  return {text, strftime(text, sizeof text, pattern, convert(&seconds, &parts))};
}

}  // namespace

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const size_t length = printable_length(text);
    if (length != 0)
      safe += text.substr(0, length);
    else
      safe += text[0] == '\t'   ? "    "
              : text[0] == '\r' ? "\\r"
              : text[0] == '\n' ? "\\n"
                                : fmt::format("\\x{:02x}", static_cast<uint8_t>(text[0]));
    text.remove_prefix(std::max<size_t>(length, 1));
  }
  return safe;
}

bool wants_colour(int descriptor) {
  return isatty(descriptor) != 0 && variable_text("NO_COLOR").empty() && variable_text("TERM") != "dumb";
}

std::string painted(std::string_view text, Ink ink, bool colour) {
  constexpr std::string_view kCodes[] = {"1", "1;31", "1;33", "1;36", "1;34", "1;32"};
  return colour ? fmt::format("\033[{}m{}\033[0m", kCodes[static_cast<int>(ink)], text) : std::string(text);
}

std::string table_text(const std::vector<std::vector<std::string>>& rows, std::string_view indent) {
  std::vector<size_t> widths;
  for (const auto& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], width(printable(row[column])));
  }
  std::string text;
  for (const auto& row : rows) {
    text += indent;
    for (size_t column = 0; column < row.size(); ++column) {
      const std::string cell = printable(row[column]);
      text += cell;
      if (column + 1 < row.size()) text.append(widths[column] - width(cell) + 2, ' ');
    }
    text += '\n';
  }
  return text;
}

std::string iso_time(int64_t nanoseconds) { return formatted_time(nanoseconds, "%Y-%m-%dT%H:%M:%SZ", gmtime_r); }

std::string friendly_time(int64_t nanoseconds) {
  const int64_t age =
      std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count() - nanoseconds;
  const std::string time =
      formatted_time(nanoseconds, age > 12 * 3600 * 1'000'000'000LL ? "%Y-%m-%d %H:%M" : "%H:%M", localtime_r);
  return age < 1'000'000'000 ? fmt::format("{} (just now)", time) : fmt::format("{} ({} ago)", time, duration(age));
}

void write_output(const std::string& path, std::string_view content) {
  FILE* file = path.empty() ? stdout : fopen(path.c_str(), "wb");
  const bool written =
      file != nullptr && fwrite(content.data(), 1, content.size(), file) == content.size() && fflush(file) == 0;
  const int error = errno;
  if (file != nullptr && file != stdout) fclose(file);
  if (!written)
    throw InputError(fmt::format("cannot write {}: {}", path.empty() ? "the output" : path, strerror(error)));
}

ProgressLine::ProgressLine(std::string_view activity, size_t total)
    : activity_(activity),
      total_(total),
      due_(isatty(STDERR_FILENO) != 0 ? std::chrono::steady_clock::now() + std::chrono::milliseconds(500)
                                      : std::chrono::steady_clock::time_point::max()) {}

ProgressLine::~ProgressLine() {
  if (shown_) fputs("\r\033[K", stderr);
}

void ProgressLine::show(size_t done) {
  const auto now = std::chrono::steady_clock::now();
  if (now < due_) return;
  due_ = now + std::chrono::milliseconds(100);
  shown_ = true;
  fputs(fmt::format("\r{} {}{}", activity_, done, done <= total_ ? fmt::format(" of {}", total_) : "").c_str(), stderr);
}

}  // namespace gputrace
