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
    kTry,          // Its handlers continue with the code after the `try`.
    kSkippingTry,  // A handler jumps out of the loop pass or the function, or the `try` has an `else`.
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
