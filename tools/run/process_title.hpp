// Changes what ps and pkill see of this process.
#pragma once

#include <string>
#include <vector>

namespace gputrace {

// The command line becomes `name` and then `words`, as far as the old one has room. The environment is erased.
void retitle_process(const std::string& name, const std::vector<std::string>& words);

}  // namespace gputrace
