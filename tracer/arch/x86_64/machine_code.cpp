#include "tracer/arch/arch.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::arch {

bool goes_on_to_dlopen(std::string_view code) {
  constexpr std::string_view kLoadLazy("\xbe\x01\0\0\0", 5);  // mov $1, %esi
  constexpr size_t kNear = 88;
  const std::string_view before = slice(code, 0, code.find(kLoadLazy));
  // From CUDA 13.5 it first compares the answer with "./.", which takes room if it is not optimised.
  const bool compares_path = contains(before, "\x3c.") && contains(before, "\x3c/");  // cmp $CHARACTER, %al
  if (before.size() > kNear && !compares_path) return false;
  std::string_view next = slice(code, before.size() + kLoadLazy.size());
  const bool moves_path = next.starts_with("\x48\x89") || next.starts_with("\x4c\x89");  // mov REGISTER, ...
  if (moves_path) next = slice(next, 3);
  return next.starts_with("\xe8") || next.starts_with("\xff\x15");  // call
}

}  // namespace gputrace::arch
