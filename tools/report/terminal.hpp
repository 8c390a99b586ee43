// Text that is safe to show, colour, tables and progress.
#pragma once

#include <chrono>
#include <string>
#include <vector>

namespace gputrace {

// Escapes control characters and invalid UTF-8, so that text from a trace stays text.
std::string printable(std::string_view text);

bool wants_colour(int descriptor);

enum class Ink { kBold, kRed, kYellow, kCyan, kBlue, kGreen };
std::string painted(std::string_view text, Ink ink, bool colour);

// Aligned columns; each line starts with `indent`.
std::string table_text(const std::vector<std::vector<std::string>>& rows, std::string_view indent);

// "2026-01-05T14:02:11Z"
std::string iso_time(int64_t nanoseconds);
// "14:02 (3 minutes ago)"
std::string friendly_time(int64_t nanoseconds);

// To stdout if `path` is empty. Throws InputError.
void write_output(const std::string& path, std::string_view content);

// A line on stderr, if that is a terminal and the work takes a while.
class ProgressLine {
 public:
  ProgressLine(std::string_view activity, size_t total);
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine();
  void show(size_t done);

 private:
  std::string_view activity_;
  size_t total_;
  std::chrono::steady_clock::time_point due_;
  bool shown_ = false;
};

}  // namespace gputrace
