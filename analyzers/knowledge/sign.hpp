// The rows of the knowledge tables. There is one table for each framework or library, in a file of its name.
#pragma once

#include <span>
#include <string_view>

#include "analyzers/model/meaning.hpp"

namespace gputrace {

enum class Field : uint8_t {
  kType,       // Of an exception: Python's name, or C++'s mangled one.
  kMessage,    // Of an exception.
  kFirstLine,  // Of that message; the rest is often a stack trace or general advice.
  kDriverLog,
  kInnermostFrame,  // Of a Python stack, written as "file:function".
  kAnyFrame,
  kLibrary,  // The file name of any native frame.
  kThreadName,
  kKernelName,  // Mangled.
  kProgram,
};

// If the field contains `phrase`, and also `also` if that is given, it has the meaning. Both are written in lower case,
// and matching ignores case.
struct Sign {
  Meaning meaning;
  Field field;
  std::string_view phrase;
  std::string_view also = {};
  bool rules_out = false;  // A match rules the meaning out, whatever other signs say.
};

constexpr Sign never(Meaning meaning, Field field, std::string_view phrase) {
  return {meaning, field, phrase, {}, true};
}

std::span<const Sign> python_signs();
std::span<const Sign> pytorch_signs();
std::span<const Sign> jax_signs();
std::span<const Sign> ray_signs();
std::span<const Sign> cuda_signs();
std::span<const Sign> nccl_signs();

}  // namespace gputrace
