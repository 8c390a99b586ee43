#include "analyzers/sources/logs/stamps.hpp"

#include <ctime>

#include "analyzers/model/units.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kDigits = "0123456789";

// strptime is slow, so a format is tried only if the text has a colon at `first_colon`.
struct Format {
  const char* text;
  size_t first_colon;
  bool has_year;
};
constexpr Format kFormats[] = {{"%Y-%m-%d %T", 13, true}, {"%Y-%m-%dT%T", 13, true},    {"%Y-%m-%d_%T", 13, true},
                               {"%Y/%m/%d %T", 13, true}, {"%a %b %d %T %Y", 13, true}, {"%b %d %T", 9, false},
                               {"E%m%d %T", 8, false},    {"W%m%d %T", 8, false},       {"I%m%d %T", 8, false},
                               {"F%m%d %T", 8, false}};

int64_t take_fraction(std::string_view& rest) {
  if (!rest.starts_with('.') && !rest.starts_with(',')) return 0;
  const std::string_view digits = slice(rest, 1, rest.find_first_not_of(kDigits, 1) - 1);
  rest = slice(rest, digits.size() + 1);
  int64_t nanoseconds = 0;
  for (size_t i = 0; i < 9; ++i) nanoseconds = nanoseconds * 10 + (i < digits.size() ? digits[i] - '0' : 0);
  return nanoseconds;
}

int64_t local_offset(int64_t seconds) {
  tm local{};
  localtime_r(&seconds, &local);
  return local.tm_gmtoff;
}

}  // namespace

std::optional<Stamp> stamp_at_start(std::string_view text, int64_t written_ns) {
  constexpr int64_t kDay = 86'400, kYear = 365 * kDay;
  for (const Format& format : kFormats) {
    if (text.size() < format.first_colon + 6 || text[format.first_colon] != ':' || text[format.first_colon + 3] != ':')
      continue;
    FixedText<48> head;
    head << text;
    tm fields{};
    const char* end = strptime(head.c_str(), format.text, &fields);
    if (end == nullptr || (format.has_year && (fields.tm_year < 71 || fields.tm_year > 199))) continue;
    std::string_view rest = slice(head.view(), end - head.c_str());
    const int64_t fraction_ns = take_fraction(rest);
    const int64_t written = std::clamp<int64_t>(written_ns / kSecond, 2 * kYear, 130 * kYear);
    for (int year = static_cast<int>(written / kYear) + 71; !format.has_year; --year) {
      fields.tm_year = year;
      if (tm copy = fields; timegm(&copy) < written + 2 * kDay) break;
    }
    int64_t seconds = timegm(&fields);
    const char* zone_end = rest.starts_with(' ') ? nullptr : strptime(rest.data(), "%z", &fields);
    seconds -= zone_end != nullptr ? fields.tm_gmtoff : local_offset(seconds);
    return Stamp{seconds * kSecond + fraction_ns,
                 static_cast<size_t>((zone_end != nullptr ? zone_end : rest.data()) - head.c_str())};
  }
  return std::nullopt;
}

std::optional<Stamp> find_stamp(std::string_view line, int64_t written_ns) {
  constexpr size_t kHead = 128;
  for (size_t colon = 0; (colon = line.find(':', colon + 1)) < std::min(kHead, line.size());) {
    if (!slice(line, colon + 3).starts_with(':')) continue;
    for (const size_t lead : {13, 9, 8}) {
      if (const auto stamp = colon >= lead ? stamp_at_start(line.substr(colon - lead), written_ns) : std::nullopt)
        return stamp;
    }
  }
  return std::nullopt;
}

}  // namespace gputrace
