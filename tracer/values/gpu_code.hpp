// One architecture's code within a module. Traces store it as it is.
#pragma once

#include <cstdint>

namespace gputrace {

enum class CodeKind : uint8_t { kPtx = 1, kCubin = 2, kIntermediate = 8 };

struct Code {
  uint16_t sm;
  uint16_t ptx_version;  // 10 * major + minor
  CodeKind kind;
  char suffix;  // 'a', 'f' or NUL
  bool operator==(const Code&) const = default;
};

// Whether the code suits a GPU of this capability. PTX also needs a driver that knows its version.
constexpr bool suits(const Code& code, int sm) {
  const bool later_in_family = sm / 10 == code.sm / 10 && sm >= code.sm;
  if (code.suffix == 'a') return sm == code.sm;
  if (code.suffix == 'f' || code.kind == CodeKind::kCubin) return later_in_family;
  return sm >= code.sm;
}

}  // namespace gputrace
