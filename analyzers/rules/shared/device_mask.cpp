#include "analyzers/rules/shared/device_mask.hpp"

#include <algorithm>

#include "analyzers/describe/words.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

std::string_view trimmed(std::string_view text) {
  text = slice(text, text.find_first_not_of(" \t\r\n"));
  return slice(text, 0, text.find_last_not_of(" \t\r\n") + 1);
}

constexpr std::string_view kDigits = "0123456789";

bool starts_with_digit(std::string_view text) { return !text.empty() && contains(kDigits, text.substr(0, 1)); }

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(tolower(static_cast<unsigned char>(letter)));
  return lower;
}

// Undoes the look-alike characters that word processors, chat programs and East Asian keyboards put in a mask.
std::string in_ascii(std::string_view text) {
  constexpr std::pair<std::string_view, std::string_view> kLookAlikes[] = {
      {"\u2018", "'"}, {"\u2019", "'"}, {"\u201c", "\""}, {"\u201d", "\""}, {"\u2013", "-"},
      {"\u2014", "-"}, {"\u2212", "-"}, {"\uff0c", ","},  {"\u3001", ","},  {"\uff1b", ";"},
      {"\u00a0", " "}, {"\u3000", " "}, {"\u200b", ""},   {"\ufeff", ""}};
  std::string ascii;
  while (!text.empty()) {
    const auto* found = std::find_if(std::begin(kLookAlikes), std::end(kLookAlikes),
                                     [&](const auto& pair) { return text.starts_with(pair.first); });
    ascii += found != std::end(kLookAlikes) ? found->second : text.substr(0, 1);
    text.remove_prefix(found != std::end(kLookAlikes) ? found->first.size() : 1);
  }
  return ascii;
}

// "0 - 3" and "0..3" become "0-3". "0 -1" stays, since -1 ends a list.
std::string with_plain_ranges(std::string text) {
  for (const std::string_view link : {" - ", "...", "..", "~"}) {
    for (size_t at = 0; (at = text.find(link, at + 1)) != std::string::npos;) {
      if (starts_with_digit(slice(text, at - 1)) && starts_with_digit(slice(text, at + link.size())))
        text.replace(at, link.size(), "-");
    }
  }
  return text;
}

// A UUID that lost its prefix, or has it in lower case.
std::optional<std::string> repaired_uuid(std::string_view entry) {
  const std::string lower = lower_case(entry);
  const bool has_prefix = lower.starts_with("gpu-") || lower.starts_with("mig-");
  const std::string_view digits = slice(lower, has_prefix ? 4 : 0);
  if (digits.size() < 8 || digits.find('-') < 8 || digits.find_first_not_of("0123456789abcdef-") != digits.npos)
    return std::nullopt;
  return fmt::format("{}-{}", lower.starts_with("mig-") ? "MIG" : "GPU", digits);
}

class MaskReader {
 public:
  explicit MaskReader(const std::vector<Device>& physical) : physical_(physical) {}

  MaskReading read(std::string_view typed) {
    constexpr size_t kLongest = 8192;  // 64 UUIDs take a third of this.
    typed = trimmed(slice(typed, 0, kLongest));
    const std::string ascii = in_ascii(typed);
    if (ascii != typed) complain("it has a typographic quote, dash, comma or space, where CUDA reads only ASCII");
    const std::string plain = with_plain_ranges(ascii);
    std::string_view mask = trimmed(slice(plain, 0, plain.find('#')));
    if (contains(plain, "#")) complain("the comment is part of the value");
    if (const size_t dollar = mask.find('$'); dollar != std::string_view::npos) {
      complain("it names a variable that was never expanded");
      // Keep the `$` as an entry, since the variable stood for at least one GPU.
      mask = slice(mask, 0, dollar + 1);
    }
    if (mask.find_first_of("\"'") != std::string_view::npos) complain("the quotes are part of the value");
    if (mask.find_first_of("[](){}") != std::string_view::npos) complain("brackets are not allowed");
    if (contains(mask, ";")) complain("only commas separate entries");
    bool needs_comma = false;
    while (!mask.empty() && reading_.meant.size() <= kMostDevices) {
      const std::string_view entry = slice(mask, 0, mask.find_first_of(",;.| \t\r\n\"'[](){}"));
      if (entry.starts_with('-')) break;  // The documented way to end the list.
      if (!entry.empty() && std::exchange(needs_comma, true)) complain("only commas separate entries");
      if (!entry.empty()) add(entry);
      if (slice(mask, entry.size()).starts_with(',') && !std::exchange(needs_comma, false))
        complain("an empty entry ends the list");
      mask = slice(mask, entry.size() + 1);
    }
    reading_.only_surplus = complaints_ != 0 && complaints_ == surplus_ && !valid_after_surplus_ &&
                            static_cast<int>(reading_.meant.size()) > surplus_;
    return reading_;
  }

 private:
  void complain(std::string problem) {
    if (complaints_++ == 0) reading_.problem = std::move(problem);
  }

  void add_exactly(std::string entry) {
    if (std::find(reading_.meant.begin(), reading_.meant.end(), entry) != reading_.meant.end())
      return complain(fmt::format("{} is listed twice", entry));
    if (!reading_.meant.empty() && starts_with_digit(entry) != starts_with_digit(reading_.meant[0]))
      complain("numbers and UUIDs cannot be mixed");
    reading_.meant.push_back(std::move(entry));
  }

  void add_index(int index) {
    if (!physical_.empty() && index >= static_cast<int>(physical_.size())) {
      complain(fmt::format("there is no GPU {}, as this machine shows {}; CUDA drops it and all that follows", index,
                           counted(physical_.size(), "GPU")));
      ++surplus_;
    } else {
      valid_after_surplus_ |= surplus_ != 0;
    }
    add_exactly(fmt::format("{}", index));
  }

  void add(std::string_view entry) {
    if (const size_t equals = entry.rfind('='); equals != std::string_view::npos) {
      complain(fmt::format("`{}` is part of the value", first_line(entry.substr(0, equals + 1), 40)));
      entry.remove_prefix(equals + 1);
      if (entry.empty()) return;
    }
    const size_t dash = entry.find_first_of("-:");
    const auto first = parse_integer<uint16_t>(slice(entry, 0, dash));
    const auto last = parse_integer<uint16_t>(slice(entry, dash + 1));
    if (first && last) {
      if (dash != std::string_view::npos) complain(fmt::format("CUDA knows no ranges such as {}", entry));
      const int count = std::min(std::abs(*last - *first), kMostDevices) + 1;
      for (int step = 0; step < count; ++step) add_index(*last >= *first ? *first + step : *first - step);
    } else if (entry.starts_with("GPU-") || entry.starts_with("MIG-")) {
      const auto is_stray = [](unsigned char letter) { return isalnum(letter) == 0 && letter != '-' && letter != '/'; };
      if (const auto* stray = std::find_if(entry.begin(), entry.end(), is_stray); stray != entry.end()) {
        complain(fmt::format("`{}` has a character that no UUID has", first_line(entry, 60)));
        entry = {entry.begin(), stray};
      }
      const auto matches = std::count_if(physical_.begin(), physical_.end(),
                                         [&](const Device& device) { return device.uuid.starts_with(entry); });
      if (!physical_.empty() && entry.starts_with("GPU-") && matches != 1)
        complain(fmt::format("{} matches {} on this machine", entry, counted(matches, "GPU")));
      add_exactly(std::string(entry));
    } else if (const std::optional<std::string> uuid = repaired_uuid(entry)) {
      complain("a UUID must start with GPU- or MIG-, in capitals");
      add_exactly(*uuid);
    } else if (lower_case(entry) == "all") {
      complain("`all` belongs to NVIDIA_VISIBLE_DEVICES; to CUDA it means no GPU");
      for (size_t index = 0; index < std::max<size_t>(physical_.size(), 1); ++index) add_index(static_cast<int>(index));
    } else {
      complain(fmt::format("`{}` is neither a number nor a UUID", first_line(entry, 40)));
      const std::string_view digits = slice(entry, entry.find_first_of(kDigits));
      add_index(parse_integer<uint16_t>(slice(digits, 0, digits.find_first_not_of(kDigits)))
                    .value_or(static_cast<uint16_t>(reading_.meant.size())));
    }
  }

  const std::vector<Device>& physical_;
  MaskReading reading_;
  int complaints_ = 0;
  int surplus_ = 0;
  bool valid_after_surplus_ = false;
};

}  // namespace

MaskReading read_mask(std::string_view mask, const std::vector<Device>& physical) {
  return hides_all(mask) ? MaskReading{} : MaskReader(physical).read(mask);
}

bool hides_all(std::string_view mask) {
  constexpr std::string_view kWrapping = " \t\r\n\"'[]";
  const std::string plain = lower_case(in_ascii(slice(mask, 0, 256)));
  mask = slice(plain, plain.find_first_not_of(kWrapping));
  mask = slice(mask, 0, mask.find_last_not_of(kWrapping) + 1);
  return mask.empty() || mask.starts_with('-') || mask == "nodevfiles" || mask == "none" || mask == "void" ||
         mask == "cpu";
}

}  // namespace gputrace
