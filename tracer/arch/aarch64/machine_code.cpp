#include <algorithm>
#include <cstddef>

#include "tracer/arch/arch.hpp"

namespace gputrace::arch {
namespace {

constexpr uint32_t kLoadLazy = 0x52800021;  // mov w1, #1

// bl, or blr with any register.
bool is_call(uint32_t instruction) { return instruction >> 26 == 0x25 || (instruction & ~0x3e0U) == 0xd63f0000; }

// cmp wANY, #CHARACTER
bool compares_with(uint32_t instruction, uint32_t character) {
  return (instruction & ~0x3e0U) == (0x7100001f | character << 10);
}

}  // namespace

bool goes_on_to_dlopen(std::string_view code) {
  constexpr ptrdiff_t kNear = 24, kMostBeforeCall = 4;
  uint32_t instructions[48 + kMostBeforeCall]{};
  const size_t count = code.copy(reinterpret_cast<char*>(instructions), 48 * sizeof(uint32_t)) / sizeof(uint32_t);
  const uint32_t *first = instructions, *end = first + count, *load = std::find(first, end, kLoadLazy);
  const auto is_compared = [&](char character) {
    return std::any_of(first, load, [&](uint32_t instruction) { return compares_with(instruction, character); });
  };
  // From CUDA 13.5 it first compares the answer with "./.", which takes room if it is not optimised.
  if (load == end || (load - first > kNear && !(is_compared('.') && is_compared('/')))) return false;
  return std::any_of(load + 1, load + 1 + kMostBeforeCall, is_call);
}

}  // namespace gputrace::arch
