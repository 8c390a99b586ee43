#include "tools/run/process_title.hpp"

#include <sys/prctl.h>

#include <algorithm>
#include <span>

#include "tracer/inspect/small_file.hpp"

namespace gputrace {
namespace {

// The memory between the addresses in a field of /proc/self/stat and in the next one.
std::span<char> area_in_stat(int field) {
  constexpr int kFieldAfterName = 3;
  char buffer[2048];
  std::string_view fields = read_small_file("/proc/self/stat", buffer);
  fields = slice(fields, fields.rfind(')') + 2);
  for (int number = kFieldAfterName; number < field; ++number) take_until(fields, ' ');
  const uint64_t start = parse_integer<uint64_t>(take_until(fields, ' ')).value_or(0);
  const uint64_t end = parse_integer<uint64_t>(take_until(fields, ' ')).value_or(0);
  if (start == 0 || end <= start) return {};
  return {reinterpret_cast<char*>(start), end - start};
}

}  // namespace

void retitle_process(const std::string& name, const std::vector<std::string>& words) {
  constexpr int kArgumentsField = 48, kEnvironmentField = 50;
  prctl(PR_SET_NAME, name.c_str());
  std::ranges::fill(area_in_stat(kEnvironmentField), '\0');

  std::string title = name;
  for (const std::string& word : words) title.append(1, '\0').append(word);
  const std::span<char> arguments = area_in_stat(kArgumentsField);
  std::ranges::fill(arguments, '\0');
  if (!arguments.empty()) title.copy(arguments.data(), arguments.size() - 1);
}

}  // namespace gputrace
