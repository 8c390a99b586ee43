#include "analyzers/check/target_names.hpp"

#include <regex.h>

#include <algorithm>
#include <map>
#include "analyzers/describe/words.hpp"
#include "analyzers/knowledge/toolkits.hpp"
#include "tracer/format/text.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

struct Model {
  const char* pattern;  // Of whole words, with letters and digits apart: "A100-80GB" is "a 100 80 gb".
  int sm;
};

// The first match decides, so names that contain a shorter one come before it.
// clang-format off
constexpr Model kModels[] = {
    {"gb 10|dgx spark", 121}, {"thor", 110}, {"g?b 300", 103}, {"g?b [12]00", 100},
    {"rtx pro|(rtx (a )?[0-9]{3,4}|[1-6][05]00) ([a-z]+ ){0,2}blackwell|(rtx )?50[5-9]0", 120},
    {"g?h (20|100|200|800)(80)?", 90},
    {"(rtx (a )?[0-9]{3,4}|[1-6][058][08]0) ([a-z]+ ){0,2}ada|l (2|4|20|40)|(rtx )?40[5-9]0|rtx 5880", 89},
    {"orin", 87},
    {"p 4 de?|a 2 (high|mega|ultra)gpu", 80},  // Cloud machines with A100s, which look like a P4 and an A2.
    {"a (30|100|800)(40|80)?", 80},
    {"a (2|10|16|40|400|500|1000|2000|3000|4000|4500|5000|5500|6000)|(rtx )?30[5-9]0|rtx 2050|mx 570", 86},
    {"t (4|400|500|550|600|1000|1200|2000)|titan rtx|quadro rtx|rtx 8000|(rtx )?20[6-8]0|16[356]0|mx [45]50", 75},
    {"xavier", 72}, {"g?v 100(16|32)?|titan v", 70}, {"tx 2", 62}, {"g?p 100", 60},
    {"p (4|6|40|400|600|620|1000|2000|2200|4000|5000|6000)|10[3-8]0|titan xp|titan x pascal|mx (150|250|350)", 61},
    {"tx 1|jetson nano", 53},
    {"9[4-6]0 mx?|m (10|1000|1200|2000 m)|k (620|1200|2200)|gtx 750", 50},
    {"m (4|6|40|60|2000|4000|5000|6000)|gtx 9[5-8]0|titan x", 52},
    {"k 80", 37}, {"k (20|40|5200|6000)|gtx titan|titan (black|z)|gtx 780", 35}, {"k 10|gtx (6[5-9]0|7[67]0)", 30}};

constexpr Model kGenerations[] = {
    {"blackwell", 100}, {"blackwell", 120}, {"hopper", 90}, {"ada|lovelace", 89}, {"ampere", 80}, {"ampere", 86},
    {"turing", 75}, {"volta", 70}, {"pascal", 60}, {"pascal", 61}, {"maxwell", 50}, {"maxwell", 52},
    {"kepler", 35}, {"kepler", 37}};

constexpr int kArchitectures[] = {
    20, 21, 30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75, 80, 86, 87, 88, 89, 90, 100, 101, 103, 107, 110, 120, 121};
// clang-format on

InputError unknown_gpu(std::string_view name) {
  return InputError(fmt::format(
      "`{}` is no GPU that gputrace knows. Give a model, such as A100 or \"RTX 5090\", or a compute capability, such "
      "as sm_120 or 8.6; `nvidia-smi --query-gpu=compute_cap --format=csv` prints it",
      name));
}

std::string words_of(std::string_view text) {
  std::string words = " ";
  for (const unsigned char letter : text) {
    const bool joins = isalnum(letter) != 0 && (isdigit(letter) != 0) == (isdigit(words.back()) != 0);
    if (!joins && words.back() != ' ') words += ' ';
    if (isalnum(letter) != 0) words += static_cast<char>(tolower(letter));
  }
  return words.back() == ' ' ? words : words + ' ';
}

// The whole match and its groups; empty if there is none.
std::vector<std::string_view> match(const std::string& pattern, const std::string& text) {
  regex_t compiled;
  regmatch_t groups[6];
  std::vector<std::string_view> found;
  if (regcomp(&compiled, pattern.c_str(), REG_EXTENDED | REG_ICASE | REG_NEWLINE) != 0) throw std::bad_alloc();
  if (regexec(&compiled, text.c_str(), std::size(groups), groups, 0) == 0) {
    for (const regmatch_t& group : groups) found.push_back(slice(text, group.rm_so, group.rm_eo - group.rm_so));
  }
  regfree(&compiled);
  return found;
}

// The pattern must not match the replacement.
std::string replaced(std::string text, const std::string& pattern, std::string_view replacement) {
  for (auto found = match(pattern, text); !found.empty(); found = match(pattern, text))
    text.replace(found[0].data() - text.data(), found[0].size(), replacement);
  return text;
}

// The parts between any of these characters, without the blanks around them.
std::vector<std::string> split(std::string_view text, std::string_view separators) {
  constexpr std::string_view kBlanks = " \t\r";
  std::vector<std::string> parts;
  while (!text.empty()) {
    std::string_view part = slice(text, 0, text.find_first_of(separators));
    text = slice(text, part.size() + 1);
    part = slice(part, part.find_first_not_of(kBlanks));
    if (!part.empty()) parts.emplace_back(slice(part, 0, part.find_last_not_of(kBlanks) + 1));
  }
  return parts;
}

// The part of `words` that matches the pattern, with the space on each side; empty if there is none.
std::string_view find_words(const std::string& words, const char* pattern) {
  // Allow a prefix, since "RTXA6000" and "8xH100" have no separator before the model.
  const auto found = match(fmt::format(" (nvidia|geforce|tesla|quadro|rtx|dgx|hgx|x)?({}) ", pattern), words);
  return found.empty() ? "" : found[0];
}

std::optional<int> architecture_in(const std::string& words) {
  const auto parts = match("^ (sm |compute |cc |compute capability )?([0-9]{1,3})( [0-9])? ([af] )?(ptx )?$", words);
  if (parts.empty()) return std::nullopt;
  const int sm = parse_integer(fmt::format("{}{}", parts[2], slice(parts[3], 1))).value_or(0);
  const bool is_known = std::find(std::begin(kArchitectures), std::end(kArchitectures), sm) != std::end(kArchitectures);
  // GPUs newer than this table can be checked too, if the number is plainly an architecture.
  const bool is_future = sm > 100 && sm < 300 && (!parts[1].empty() || !parts[3].empty());
  return is_known || is_future ? std::optional(sm) : std::nullopt;
}

// "8.0 8.6 9.0+PTX", as in TORCH_CUDA_ARCH_LIST. Empty unless all are architectures.
std::vector<TargetGpu> architectures_in(const std::string& name) {
  if (const auto sm = architecture_in(words_of(name))) return {{"", *sm}};
  std::vector<TargetGpu> gpus;
  for (const std::string& word : split(name, " \t")) {
    const auto sm = architecture_in(words_of(word));
    if (!sm) return {};
    gpus.push_back({"", *sm});
  }
  return gpus;
}

// One for each architecture, in the order of the words.
std::vector<TargetGpu> models_in(std::string words) {
  std::map<size_t, TargetGpu> by_place;
  const auto take = [&](std::string_view found, const std::string& name, int sm) {
    const size_t place = found.data() - words.data();
    const auto is_same = [&](const auto& entry) { return entry.second.sm == sm; };
    if (std::ranges::none_of(by_place, is_same)) by_place[place] = {name, sm};
    // Blank out the match, so that no shorter name is found inside it.
    words.replace(place + 1, found.size() - 2, found.size() - 2, '#');
  };
  for (const Model& model : kModels) {
    for (std::string_view found; !(found = find_words(words, model.pattern)).empty();) {
      std::string name = replaced(std::string(found), " ", "");
      std::ranges::transform(name, name.begin(), toupper);
      take(found, name, model.sm);
    }
  }
  for (std::string_view found; !(found = find_words(words, "sm [0-9]{2,3}")).empty();) {
    const auto sm = architecture_in(std::string(found));
    if (!sm) break;
    take(found, "", *sm);
  }
  std::vector<TargetGpu> gpus;
  gpus.reserve(by_place.size());
  for (const auto& [place, gpu] : by_place) gpus.push_back(gpu);
  return gpus;
}

// Empty for text that only accompanies a name, such as a memory size or a column heading.
std::vector<TargetGpu> gpus_in(const std::string& name) {
  if (std::vector<TargetGpu> gpus = architectures_in(name); !gpus.empty()) return gpus;
  // Remove Slurm's count and the memory size, or "a100_80gb:10" would be read as a GB10.
  const std::string words =
      words_of(replaced(replaced(name, ":[0-9]{1,2}$", ""), "(^|[^a-z0-9])[0-9]+ ?[GM]i?B\\b", " "));
  if (!match("^ ((gres|gpu|nvidia com|name|compute cap|memory total|mib|pcie|nvl|sxm( [0-9])?) )*$", words).empty())
    return {};
  std::vector<TargetGpu> gpus = models_in(words);
  if (gpus.size() == 1) gpus.front().name = name;
  if (!gpus.empty()) return gpus;
  for (const Model& generation : kGenerations) {
    if (!find_words(words, generation.pattern).empty()) gpus.push_back({name, generation.sm});
  }
  if (!gpus.empty()) return gpus;
  if (const auto parts = match("rtx ([2-6][05]00) ", words); !parts.empty()) {
    throw InputError(fmt::format(
        "several GPUs are called RTX {0}: give \"Quadro RTX {0}\", \"RTX A{0}\", \"RTX {0} Ada\" or \"RTX PRO {0}\"",
        parts[1]));
  }
  throw unknown_gpu(name);
}

// A release, or the CUDA version that it serves.
std::optional<TargetDriver> driver_numbered(const std::string& version) {
  const auto parts = match("^[rv]?([0-9]{1,5})(\\.([0-9]{1,3}))?(\\.[0-9]+)?$", version);
  if (parts.empty()) return std::nullopt;
  const int number = parse_integer(parts[1]).value_or(0);
  const int minor = parse_integer(parts[3]).value_or(0);
  if (number >= 8 && number < 30 && minor < 100) return TargetDriver{"", 1000 * number + 10 * minor};
  // The form that cudaDriverGetVersion returns, which PyTorch's message about an old driver quotes.
  if (number >= 8000 && number < 30000 && number % 10 == 0 && parts[2].empty()) return TargetDriver{"", number};
  if (number < 340 || number >= 1000) return std::nullopt;
  TargetDriver driver{fmt::format("{}{}{}", parts[1], parts[2], parts[4]), 9000};
  if (number >= 410) driver.cuda_version = number >= 440 ? 10020 : 10000;
  for (const Toolkit& toolkit : kToolkits) {
    if (toolkit.driver_branch <= number) driver.cuda_version = toolkit.version;
  }
  return driver;
}

// If the text labels versions as the driver's, as a tool's output does, returns those. Otherwise returns all its words
// except those such as "driver" and "version".
std::vector<std::string> versions_in(std::string text) {
  const std::string labelled =
      "(driver version|cuda version|found version|kernel module( for [a-z0-9_]+)?)[ :=]+([0-9]+(\\.[0-9]+)*)";
  std::vector<std::string> versions;
  for (auto found = match(labelled, text); !found.empty(); found = match(labelled, text)) {
    versions.emplace_back(found[3]);
    text.erase(found[0].data() - text.data(), found[0].size());
  }
  if (!versions.empty()) return versions;
  return split(replaced(text, "nvidia|driver|cuda|version|server|open", " "), " \t\n,:=_-()");
}

}  // namespace

std::vector<TargetGpu> gpus_named(std::string_view text) {
  // The letters and digits of a UUID can spell a model, and a MIG instance is part of the GPU above it.
  const std::string names =
      replaced(std::string(text),
               "\\(UUID:[^)]*\\)?|\\bGPU [0-9]+:|\\b(GPU|MIG)-[0-9a-f]{8}[-0-9a-f]*|^ *MIG .*Device +[0-9]+:", "");
  std::vector<TargetGpu> gpus;
  for (const std::string& name : split(replaced(names, "\\b(or|and|vs)\\b\\.?", ","), ",;/|&\n")) {
    for (const TargetGpu& gpu : gpus_in(name)) {
      if (std::ranges::count(gpus, gpu.label(), &TargetGpu::label) == 0) gpus.push_back(gpu);
    }
  }
  if (gpus.empty()) throw unknown_gpu(text);
  return gpus;
}

TargetDriver driver_named(std::string_view text) {
  const auto unknown = [&] {
    return InputError(fmt::format(
        "`{}` is no driver version. Give one of the two at the top of nvidia-smi's output, such as 550.54.15 or 12.4",
        text));
  };
  std::optional<TargetDriver> by_release, by_cuda_version;
  for (const std::string& version : versions_in(std::string(text))) {
    const std::optional<TargetDriver> driver = driver_numbered(version);
    if (!driver) throw unknown();
    std::optional<TargetDriver>& known = driver->release.empty() ? by_cuda_version : by_release;
    if (known && (known->release != driver->release || known->cuda_version != driver->cuda_version))
      throw InputError(
          fmt::format("`{}` names several drivers; check against one at a time, or give the oldest", text));
    known = driver;
  }
  if (!by_release && !by_cuda_version) throw unknown();
  // With NVIDIA's compatibility package, a release serves a newer CUDA version than its own.
  return {by_release ? by_release->release : "", (by_cuda_version ? by_cuda_version : by_release)->cuda_version};
}

}  // namespace gputrace
