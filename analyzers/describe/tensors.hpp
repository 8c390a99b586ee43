// The variables that an exception's frames held.
#pragma once

#include "analyzers/rule.hpp"

namespace gputrace {

using Values = std::vector<const wire::Value*>;

Values tensors_in(const Failure& exception, wire::Id frame);

// What the user's own line was working with.
struct UserLine {
  std::optional<Frame> frame;
  std::string source;
  Values on_line;  // Tensors that the line names; all of the frame's if its text is not available.
  Values all;
};
UserLine user_line(const Diagnosis& diagnosis, const Process& process, const Failure& exception);

// "`scores` is [75, 8] float32 on cuda:0"
std::string tensor_sentence(const wire::Value& tensor);
std::vector<Facts> tensor_facts(const Values& tensors);

}  // namespace gputrace
