// Input that cannot be used at all. The message names the cause.
#pragma once

#include <stdexcept>

namespace gputrace {

class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace gputrace
