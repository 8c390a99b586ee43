#include "tracer/values/symbols.hpp"

#include <cxxabi.h>

#include <memory>

namespace gputrace {

std::string demangle(std::string_view name) {
  std::string text(name);
  if (!name.starts_with("_Z")) return text;
  const std::unique_ptr<char, decltype(&free)> readable(abi::__cxa_demangle(text.c_str(), nullptr, nullptr, nullptr),
                                                        free);
  return readable ? readable.get() : text;
}

std::string bare_function_name(std::string_view demangled) {
  constexpr std::string_view kAnonymous = "(anonymous namespace)";
  std::string name;
  int depth = 0;
  for (size_t i = 0; i < demangled.size(); ++i) {
    const char letter = demangled[i];
    if (demangled.substr(i).starts_with(kAnonymous))
      i += kAnonymous.size() - 1;
    else if (letter == '<')
      ++depth;
    else if (letter == '>')
      --depth;
    else if (depth != 0)
      continue;
    else if (letter == '(')
      break;
    else if (letter == ':' || letter == ' ')
      name.clear();
    else
      name += letter;
  }
  return name;
}

}  // namespace gputrace
