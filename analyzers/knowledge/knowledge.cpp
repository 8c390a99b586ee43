#include "analyzers/knowledge/knowledge.hpp"

#include <algorithm>
#include <set>

#include "analyzers/knowledge/memory_messages.hpp"
#include "analyzers/knowledge/printed_names.hpp"
#include "analyzers/knowledge/sign.hpp"
#include "tracer/format/text.hpp"

namespace gputrace {
namespace {

constexpr std::string_view kRedacted = "[redacted]";
constexpr size_t kLongestFirstLine = 600;

const std::vector<Sign>& signs_for(Field field) {
  static const auto by_field = [] {
    std::map<Field, std::vector<Sign>> all;
    for (const auto table : {python_signs(), pytorch_signs(), jax_signs(), ray_signs(), cuda_signs(), nccl_signs()}) {
      for (const Sign& sign : table) all[sign.field].push_back(sign);
    }
    return all;
  }();
  return by_field.at(field);
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) letter = static_cast<char>(tolower(static_cast<unsigned char>(letter)));
  return lower;
}

std::string_view first_line_of(std::string_view message) {
  message = slice(message, message.find_first_not_of("\n "));
  return slice(message, 0, std::min(message.find('\n'), kLongestFirstLine));
}

std::vector<const Sign*> signs_in(Field field, std::string_view text) {
  const std::string lower = lower_case(text);
  std::vector<const Sign*> found;
  for (const Sign& sign : signs_for(field)) {
    if (contains(lower, sign.phrase) && contains(lower, sign.also)) found.push_back(&sign);
  }
  return found;
}

// Collects the signs found in the fields of one exception, kernel, thread or process.
class Reading {
 public:
  Reading& read(Field field, std::string_view text) {
    for (const Sign* sign : signs_in(field, text)) signs_.insert(sign);
    return *this;
  }

  Reading& read_stack(const Stacks& stacks, Site site) {
    const std::vector<Frame> frames = stacks.python(site.python);
    for (const Frame& frame : frames) {
      const std::string text = frame.file + ':' + frame.function;
      read(Field::kAnyFrame, text);
      if (&frame == &frames.front()) read(Field::kInnermostFrame, text);
    }
    for (const NativeFrame& frame : stacks.native(site.native)) {
      if (frame.library != nullptr) read(Field::kLibrary, base_name(frame.library->path));
    }
    return *this;
  }

  Meanings meanings() const {
    Meanings meanings;
    for (const Sign* sign : signs_) {
      if (!sign->rules_out) meanings.add(sign->meaning);
    }
    for (const Sign* sign : signs_) {
      if (sign->rules_out) meanings.remove(sign->meaning);
    }
    return meanings;
  }

 private:
  std::set<const Sign*> signs_;
};

// The word after the first of the markers that the text holds.
std::string word_after(std::string_view text, std::initializer_list<std::string_view> markers, size_t longest) {
  for (const std::string_view marker : markers) {
    const size_t at = text.find(marker);
    if (at == std::string_view::npos) continue;
    const std::string_view rest = slice(text, at + marker.size());
    return std::string(slice(rest, 0, std::min(rest.find_first_of(" ,;<\n"), longest)));
  }
  return "";
}

std::vector<std::string> devices_named(std::string_view line) {
  constexpr std::string_view kPrefix = "cuda:";
  std::set<std::string> devices;
  for (size_t at = line.find(kPrefix); at != std::string_view::npos; at = line.find(kPrefix, at + 1)) {
    const std::string_view rest = slice(line, at + kPrefix.size());
    const std::string_view digits = slice(rest, 0, rest.find_first_not_of("0123456789"));
    if (!digits.empty()) devices.emplace(slice(line, at, kPrefix.size() + digits.size()));
  }
  if (contains(lower_case(line), "cpu")) devices.emplace("cpu");
  return {devices.begin(), devices.end()};
}

// Triton's exception has the arguments: needed, limit, what.
std::optional<Excess> excess_in(std::string_view message) {
  const auto next = [&] {
    const std::string_view argument = take_until(message, ',');
    return slice(argument, argument.find_first_not_of(' '));
  };
  const auto needed = parse_integer<int64_t>(next()), limit = parse_integer<int64_t>(next());
  if (!needed || !limit) return std::nullopt;
  return Excess{std::string(next()), *needed, *limit};
}

void explain(const Stacks& stacks, Exception& exception) {
  Reading reading;
  if (exception.how == Raised::kDriverLog) {
    reading.read(Field::kDriverLog, exception.message);
  } else {
    const std::string_view first_line = first_line_of(exception.message);
    reading.read(Field::kType, exception.type).read(Field::kMessage, exception.message);
    reading.read(Field::kFirstLine, first_line).read_stack(stacks, exception.site);
    exception.devices = devices_named(first_line);
    exception.full_gpu = parse_integer(word_after(first_line, {". GPU ", "(GPU "}, 2)).value_or(kNoDevice);
    exception.missing_symbol = word_after(exception.message, {"undefined symbol: ", ": symbol "}, 400);
    // NCCL names the other end in its messages, which frameworks quote: "... remote peer node3<51234>".
    exception.peer = word_after(
        exception.message, {"remote peer ", "from peer ", "Connect to ", "connect to ", "recv from ", "send to "}, 80);
  }
  exception.meanings = reading.meanings();
  if (exception.means(Meaning::kBeyondLimit)) exception.excess = excess_in(exception.message);
  if (const MemoryAccount account = memory_account_in(exception.message); account.requested)
    exception.memory = std::make_shared<MemoryAccount>(account);
  if (exception.message.starts_with(kRedacted)) exception.message.clear();
}

}  // namespace

void Knowledge::apply(Process& process) {
  // A process that sets its title wipes its script's name, which the bottom of its stack still has.
  const Site first_site = process.started ? process.started->site : Site{};
  process.meanings =
      Reading().read(Field::kProgram, process.program).read_stack(process.stacks, {0, first_site.python}).meanings();
  for (Exception& exception : process.exceptions) explain(process.stacks, exception);
  for (Exception& message : process.nccl_messages) explain(process.stacks, message);
  for (auto& [id, kernel] : process.kernels) {
    const auto [known, is_new] = of_kernels_.try_emplace(kernel.name);
    if (is_new) known->second = Reading().read(Field::kKernelName, kernel.name).meanings();
    kernel.meanings = known->second;
  }
  if (!process.sighting) return;
  for (Sighting::Thread& thread : process.sighting->threads)
    thread.meanings =
        Reading().read(Field::kThreadName, thread.name).read_stack(process.stacks, thread.site).meanings();
}

Meanings meanings_of(std::string_view type, std::string_view message) {
  return Reading()
      .read(Field::kType, type)
      .read(Field::kMessage, message)
      .read(Field::kFirstLine, first_line_of(message))
      .meanings();
}

bool is_known_nccl_complaint(std::string_view message) {
  const Meanings meanings = meanings_of("", message);
  const bool is_cudas = contains(message, "Cuda failure") && !contains(message, "shutting down");
  bool is_known =
      meanings.has(Meaning::kTooManyFiles) || result_in(message) || is_cudas || contains(message, "neither AF_INET");
  for (auto one = static_cast<int>(Meaning::kSegmentNotMade); one <= static_cast<int>(Meaning::kNcclOutOfGpuMemory);
       ++one)
    is_known |= meanings.has(static_cast<Meaning>(one));
  return is_known;
}

std::string redacted_message(std::string_view message) {
  const auto phrases = [](Field field, std::string_view text) {
    std::string found;
    for (const Sign* sign : signs_in(field, text))
      found.append("|").append(sign->phrase).append("|").append(sign->also);
    return found;
  };
  std::string first_line = phrases(Field::kFirstLine, first_line_of(message));
  for (const std::string& device : devices_named(first_line_of(message))) first_line += '|' + device;
  const std::string rest = phrases(Field::kMessage, message) + phrases(Field::kDriverLog, message) +
                           (memory_account_in(message).requested ? memory_figures_in(message) : "");
  return first_line.empty() && rest.empty() ? "" : std::string(kRedacted) + first_line + '\n' + rest;
}

bool is_gpu_library(std::string_view path) {
  return Reading().read(Field::kLibrary, base_name(path)).meanings().has(Meaning::kInGpuLibrary);
}

}  // namespace gputrace
