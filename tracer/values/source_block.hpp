// The lines of a source file that one statement governs.
#pragma once

#include <compare>
#include <cstdint>

namespace gputrace {

struct SourceBlock {
  // Values are part of the trace format: add at the end.
  enum class Kind : uint32_t {
    kLoop,
    kBranch,
    kBranchOnRank,
    kTry,          // Its handlers go on with what follows it.
    kSkippingTry,  // One of them leaves the loop's pass, the loop or the function.
    kCleanUp,      // A `finally`, or a handler that ends by raising or exiting.
    kFunction,
  };

  Kind kind;
  int32_t first_line;  // That of the statement itself.
  int32_t last_line;

  bool holds(int line) const { return line >= first_line && line <= last_line; }
  auto operator<=>(const SourceBlock&) const = default;
};

}  // namespace gputrace
