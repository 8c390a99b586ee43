// The variables that an exception's frames held.
#pragma once

#include "analyzers/rules/rule.hpp"

namespace gputrace {

using Values = std::vector<const Value*>;

Values tensors_in(const Exception& exception, uint32_t frame);

// What the user's own line was working with.
struct UserLine {
  std::optional<Frame> frame;
  std::string source;
  Values on_line;  // Tensors that the line names; all of the frame's if its text is not available.
  Values all;
};
UserLine user_line(const Analysis& analysis, const Process& process, const Exception& exception);

// "`scores` is [75, 8] float32 on cuda:0"
std::string tensor_sentence(const Value& tensor);
std::vector<Facts> tensor_facts(const Values& tensors);

}  // namespace gputrace
