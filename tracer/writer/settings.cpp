#include "tracer/writer/settings.hpp"

#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

// Accepts 32M, 32m, 32MB, 32MiB, "32 M" and plain bytes.
std::optional<uint64_t> parse_size(std::string_view text) {
  const size_t digits = text.find_first_not_of("0123456789");
  const auto number = parse_integer<uint32_t>(slice(text, 0, digits));
  FixedText<8> unit;
  for (const char letter : slice(text, digits)) {
    if (letter != ' ' && letter != '\r') unit << static_cast<char>(letter | 0x20);
  }
  if (!number) return std::nullopt;
  if (unit.empty() || unit.view() == "b") return *number;
  const size_t power = std::string_view("kmg").find(unit.view()[0]);
  const std::string_view rest = slice(unit.view(), 1);
  if (power == std::string_view::npos || !(rest.empty() || rest == "b" || rest == "ib")) return std::nullopt;
  return uint64_t{*number} << 10 * (power + 1);
}

}  // namespace

Settings read_settings() {
  Settings settings;
  const auto check = [&](std::string_view name, std::string_view expectation, auto accept) {
    const std::string_view value = variable_text(name);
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
        [](std::string_view value) { return value == "0" || value == "1"; });
  return settings;
}

bool recording_disabled() {
  return variable_text("GPUTRACE_DISABLE") == "1" || variable_text("GPUTRACE_OUTPUT") == "/dev/null";
}

PathText output_pattern(std::string_view directory) {
  const std::string_view output = variable_text("GPUTRACE_OUTPUT");
  PathText pattern;
  if (!output.starts_with('/')) {
    for (const char letter : directory) pattern << (letter == '%' ? "%%" : std::string_view(&letter, 1));
    pattern << '/';
  }
  pattern << output;
  return pattern;
}

}  // namespace gputrace
