#include "analyzers/check/target_names.hpp"

#include <regex.h>

#include "analyzers/describe/toolkits.hpp"
#include "analyzers/describe/words.hpp"
#include "tracer/reader/trace.hpp"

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
    {"rtx pro|(rtx|[1-6][05]00) .*blackwell|(rtx )?50[5-9]0", 120},
    {"g?h (20|100|200|800)(80)?", 90},
    {"(rtx|[1-6][058][08]0) .*ada|l (2|4|20|40)|(rtx )?40[5-9]0|rtx 5880", 89},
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
std::vector<std::string> match(const std::string& pattern, const std::string& text) {
  regex_t compiled;
  regmatch_t groups[6];
  std::vector<std::string> found;
  if (regcomp(&compiled, pattern.c_str(), REG_EXTENDED | REG_ICASE) != 0) throw std::bad_alloc();
  if (regexec(&compiled, text.c_str(), std::size(groups), groups, 0) == 0) {
    for (const regmatch_t& group : groups) found.emplace_back(slice(text, group.rm_so, group.rm_eo - group.rm_so));
  }
  regfree(&compiled);
  return found;
}

bool has_words(const std::string& words, const char* pattern) {
  // "RTXA6000" and "8xH100" have nothing to part their words.
  return !match(fmt::format(" (nvidia|geforce|tesla|quadro|rtx|dgx|hgx|x)?({}) ", pattern), words).empty();
}

std::optional<int> architecture_in(const std::string& words) {
  const auto parts = match("^ (sm |compute |cc |compute capability )?([0-9]{1,3})( [0-9])? ([af] )?(ptx )?$", words);
  if (parts.empty()) return std::nullopt;
  const int sm = parse_integer(parts[2] + std::string(slice(parts[3], 1))).value_or(0);
  const bool is_known = std::find(std::begin(kArchitectures), std::end(kArchitectures), sm) != std::end(kArchitectures);
  // GPUs newer than this table can be checked too, if the number is plainly an architecture.
  const bool is_future = sm > 100 && sm < 300 && !(parts[1] + parts[3]).empty();
  return is_known || is_future ? std::optional(sm) : std::nullopt;
}

}  // namespace

std::vector<TargetGpu> gpus_named(std::string_view text) {
  const std::string words = words_of(text);
  const std::string name(slice(text, text.find_first_not_of(' ')));
  if (const auto sm = architecture_in(words)) return {{"", *sm}};
  for (const Model& model : kModels) {
    if (has_words(words, model.pattern)) return {{name, model.sm}};
  }
  std::vector<TargetGpu> gpus;
  for (const Model& generation : kGenerations) {
    if (has_words(words, generation.pattern)) gpus.push_back({name, generation.sm});
  }
  if (!gpus.empty()) return gpus;
  if (const auto parts = match("rtx ([2-6][05]00) ", words); !parts.empty()) {
    throw InputError(fmt::format(
        "several GPUs are called RTX {0}: give \"Quadro RTX {0}\", \"RTX A{0}\", \"RTX {0} Ada\" or \"RTX PRO {0}\"",
        parts[1]));
  }
  throw InputError(fmt::format(
      "`{}` is no GPU that gputrace knows. Give a model, such as A100 or \"RTX 5090\", or a compute capability, such "
      "as sm_120 or 8.6; `nvidia-smi --query-gpu=compute_cap --format=csv` prints it",
      text));
}

TargetDriver driver_named(std::string_view text) {
  const auto parts = match("^ *(r|cuda[ _-]*)?([0-9]{1,4})(\\.([0-9]{1,3}))?(\\.[0-9]+)? *$", std::string(text));
  const int number = parts.empty() ? 0 : parse_integer(parts[2]).value_or(0);
  const int minor = parts.empty() ? 0 : parse_integer(parts[4]).value_or(0);
  if (number >= 8 && number < 30 && minor < 100) return {"", 1000 * number + 10 * minor};
  if (number < 340 || mentions(text, {"cuda"})) {
    throw InputError(fmt::format(
        "`{}` is no driver version. Give one of the two at the top of nvidia-smi's output, such as 550.54.15 or 12.4",
        text));
  }
  TargetDriver driver{parts[2] + parts[3] + parts[5], number >= 440 ? 10020 : number >= 410 ? 10000 : 9000};
  for (const Toolkit& toolkit : kToolkits) {
    if (toolkit.driver_branch <= number) driver.cuda_version = toolkit.version;
  }
  return driver;
}

}  // namespace gputrace
