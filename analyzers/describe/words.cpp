#include "analyzers/describe/words.hpp"

#include <algorithm>
#include <csignal>

#include "tracer/format/text.hpp"

namespace gputrace {

bool mentions(std::string_view text, std::initializer_list<std::string_view> words) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(tolower(static_cast<unsigned char>(letter)));
  return std::any_of(words.begin(), words.end(), [&](std::string_view word) { return contains(lower, word); });
}

bool uses_name(std::string_view line, std::string_view name) {
  const auto is_name_letter = [&](size_t index) {
    return index < line.size() && (isalnum(static_cast<unsigned char>(line[index])) != 0 || line[index] == '_');
  };
  for (size_t at = line.find(name); !name.empty() && at != std::string_view::npos; at = line.find(name, at + 1)) {
    if (!is_name_letter(at - 1) && !is_name_letter(at + name.size())) return true;
  }
  return false;
}

std::string join(const std::vector<std::string>& parts, std::string_view separator, size_t most) {
  std::string text;
  for (size_t i = 0; i < std::min(parts.size(), most); ++i)
    text += fmt::format("{}{}", i == 0 ? "" : separator, parts[i]);
  return parts.size() > most ? fmt::format("{} and {} more", text, parts.size() - most) : text;
}

std::string ranges(std::vector<int> numbers) {
  constexpr size_t kMostRanges = 8;
  std::sort(numbers.begin(), numbers.end());
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  std::vector<std::string> parts;
  size_t next = 0;
  while (next < numbers.size() && parts.size() < kMostRanges) {
    const size_t first = next++;
    while (next < numbers.size() && numbers[next] - 1 == numbers[next - 1]) ++next;
    parts.push_back(next - first == 1 ? fmt::format("{}", numbers[first])
                                      : fmt::format("{}-{}", numbers[first], numbers[next - 1]));
  }
  return next < numbers.size() ? fmt::format("{} and {} more", join(parts), numbers.size() - next) : join(parts);
}

std::string counted(uint64_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return fmt::format("1 {}", singular);
  return plural.empty() ? fmt::format("{} {}s", count, singular) : fmt::format("{} {}", count, plural);
}

std::string with_commas(uint64_t number) {
  return number < 1000 ? std::to_string(number) : fmt::format("{},{:03}", with_commas(number / 1000), number % 1000);
}

std::string byte_size(uint64_t bytes) {
  if (bytes < 1024) return counted(bytes, "byte");
  double size = static_cast<double>(bytes) / 1024;
  const char* unit = "KMGTPE";
  for (; size >= 1024; size /= 1024) ++unit;
  std::string number = fmt::format("{:.1f}", size);
  if (number.ends_with(".0")) number.resize(number.size() - 2);
  return fmt::format("{} {}iB", number, *unit);
}

std::string duration(int64_t nanoseconds) {
  const int64_t seconds = nanoseconds / 1'000'000'000;
  if (seconds < 1) return fmt::format("{} ms", std::max<int64_t>(nanoseconds, 0) / 1'000'000);
  if (seconds < 120) return fmt::format("{} s", seconds);
  if (seconds < 2 * 3600) return counted(seconds / 60, "minute");
  return seconds < 48 * 3600 ? counted(seconds / 3600, "hour") : counted(seconds / (24 * 3600), "day");
}

std::string fine_duration(double nanoseconds) {
  const double milliseconds = nanoseconds / 1e6;
  if (milliseconds < 0.00005) return "0 ms";
  if (milliseconds >= 120'000) return duration(static_cast<int64_t>(nanoseconds));
  if (milliseconds >= 999.5) return fmt::format("{:.3g} s", milliseconds / 1000);
  return milliseconds >= 0.01 ? fmt::format("{:.{}g} ms", milliseconds, milliseconds < 1 ? 2 : 3)
                              : fmt::format("{:.4f} ms", milliseconds);
}

std::string percent(double share) { return fmt::format("{:.0f} %", std::clamp(share, 0.0, 1.0) * 100); }

std::string first_line(std::string_view text, size_t most) {
  text = slice(text, text.find_first_not_of("\n "));
  const std::string_view line = take_until(text, '\n');
  return line.size() <= most ? std::string(line) : fmt::format("{}...", line.substr(0, most));
}

std::string signal_name(int signal) {
  constexpr std::pair<int, const char*> kNames[] = {
      {SIGHUP, "HUP"},   {SIGINT, "INT"},   {SIGQUIT, "QUIT"}, {SIGILL, "ILL"},   {SIGTRAP, "TRAP"},
      {SIGABRT, "ABRT"}, {SIGBUS, "BUS"},   {SIGFPE, "FPE"},   {SIGKILL, "KILL"}, {SIGUSR1, "USR1"},
      {SIGSEGV, "SEGV"}, {SIGUSR2, "USR2"}, {SIGALRM, "ALRM"}, {SIGTERM, "TERM"}, {SIGXCPU, "XCPU"}};
  for (const auto& [number, name] : kNames) {
    if (number == signal) return fmt::format("SIG{}", name);
  }
  return fmt::format("signal {}", signal);
}

std::string cuda_version(int version) { return fmt::format("{}.{}", version / 1000, version % 1000 / 10); }

std::string nccl_version(int version) {
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace gputrace
