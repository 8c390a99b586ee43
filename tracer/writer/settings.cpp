#include "tracer/writer/settings.hpp"

#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

FixedText<16> folded(std::string_view text) {
  FixedText<16> lower;
  for (const char letter : text) {
    if (letter != ' ') lower << static_cast<char>(letter >= 'A' && letter <= 'Z' ? letter | 0x20 : letter);
  }
  return lower;
}

// Accepts 32M, 32m, 32MB, 32Mi, 32MiB, "32 M", 0.5G and plain bytes.
std::optional<uint64_t> parse_size(std::string_view text) {
  const size_t unit_start = text.find_first_not_of("0123456789.");
  std::string_view decimals = slice(text, 0, unit_start);
  const std::string_view whole = take_until(decimals, '.');
  decimals = slice(decimals, 0, 3);
  const auto count = whole.empty() && !decimals.empty() ? 0 : parse_integer<uint64_t>(whole);
  auto thousandths = decimals.empty() ? 0 : parse_integer<uint64_t>(decimals);
  if (!count || !thousandths) return std::nullopt;
  for (size_t digits = decimals.size(); digits < 3; ++digits) *thousandths *= 10;

  const FixedText<16> unit = folded(slice(text, unit_start));
  if (unit.empty() || unit.view() == "b") return decimals.empty() ? count : std::nullopt;
  const size_t power = std::string_view("kmgt").find(unit.view()[0]);
  const std::string_view rest = slice(unit.view(), 1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "i" || rest == "ib"))
    return std::nullopt;
  const size_t shift = 10 * (power + 1);
  if (*count >> (60 - shift) != 0) return std::nullopt;
  return (*count << shift) + (*thousandths << shift) / 1000;
}

// The shell leaves a quoted ~ as it is, and so do Slurm's and Kubernetes' files.
bool starts_at_home(std::string_view path) { return path == "~" || path.starts_with("~/"); }

void append_escaped(PathText& pattern, std::string_view path) {
  for (const char letter : path) pattern << (letter == '%' ? "%%" : std::string_view(&letter, 1));
}

}  // namespace

std::string_view setting(std::string_view name) {
  constexpr std::string_view kBlank = " \t\r\n";
  std::string_view value = variable_text(name);
  value = slice(value, value.find_first_not_of(kBlank));
  value = slice(value, 0, value.find_last_not_of(kBlank) + 1);
  const bool is_quoted = value.size() >= 2 && value.front() == value.back() && (value[0] == '"' || value[0] == '\'');
  return is_quoted ? slice(value, 1, value.size() - 2) : value;
}

std::optional<bool> parse_switch(std::string_view text) {
  const FixedText<16> word = folded(text);
  for (const std::string_view yes : {"1", "true", "yes", "on"}) {
    if (word.view() == yes) return true;
  }
  for (const std::string_view no : {"0", "false", "no", "off"}) {
    if (word.view() == no) return false;
  }
  return std::nullopt;
}

Settings read_settings() {
  Settings settings;
  const auto check = [&](std::string_view name, std::string_view expectation, auto accept) {
    const std::string_view value = setting(name);
    if (value.empty() || accept(value)) return;
    if (!settings.complaint.empty()) settings.complaint << "; ";
    settings.complaint << name << '=' << slice(value, 0, 20) << " is not " << expectation;
  };
  check("GPUTRACE_BUFFER", "a size from 256K to 4G, so using 32M", [&](std::string_view value) {
    const uint64_t size = parse_size(value).value_or(0);
    if (size < TraceWriter::kSmallestSize || size > wire::kLargestFile) return false;
    settings.buffer_bytes = size;
    return true;
  });
  constexpr uint64_t kBuffersInLimit = 16;
  settings.limit_bytes = std::max(settings.limit_bytes, kBuffersInLimit * settings.buffer_bytes);
  check("GPUTRACE_LIMIT", "a size of 1M or more, so using the default", [&](std::string_view value) {
    const uint64_t size = parse_size(value).value_or(0);
    if (size < 1 << 20) return false;
    settings.limit_bytes = size;
    return true;
  });
  check("GPUTRACE_NVML", "0 or 1, so using NVML", [&](std::string_view value) {
    settings.uses_nvml = parse_switch(value).value_or(true);
    return parse_switch(value).has_value();
  });
  check("GPUTRACE_OUTPUT", "usable without HOME, so using the working folder",
        [](std::string_view value) { return !starts_at_home(value) || variable_text("HOME").starts_with('/'); });
  check("GPUTRACE_KEEP", "a number of runs, so using 3", [&](std::string_view value) {
    const auto count = parse_integer<unsigned>(value);
    if (count) settings.earlier_runs_kept = *count;
    return count.has_value();
  });
  check("GPUTRACE_MODE", "an octal mode that lets the owner read, so using 0600", [&](std::string_view value) {
    const mode_t mode = parse_integer<mode_t>(value, 8).value_or(0);
    if (mode > 0777 || (mode & 0400) == 0) return false;
    settings.file_mode = mode;
    return true;
  });
  check("GPUTRACE_SPOOL", "an absolute path, so ignoring it",
        [](std::string_view value) { return value.starts_with('/'); });
  check("GPUTRACE_DISABLE", "0 or 1, so recording",
        [](std::string_view value) { return parse_switch(value).has_value(); });
  return settings;
}

bool recording_disabled() {
  return parse_switch(setting("GPUTRACE_DISABLE")).value_or(false) || setting("GPUTRACE_OUTPUT") == "/dev/null";
}

PathText output_pattern(std::string_view directory) {
  std::string_view output = setting("GPUTRACE_OUTPUT");
  if (starts_at_home(output)) {
    if (variable_text("HOME").starts_with('/')) directory = variable_text("HOME");
    output = slice(output, output.find_first_not_of('/', 1));
  }
  PathText pattern;
  if (!output.starts_with('/')) {
    append_escaped(pattern, directory);
    pattern << '/';
  }
  pattern << output;
  return pattern;
}

}  // namespace gputrace
