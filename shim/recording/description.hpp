// What the process is: its command, and the variables that bear on diagnosis.
#pragma once

#include <string_view>

namespace gputrace::shim {

void describe_command(std::string_view directory);
// Records the variables, and the rank, where they have changed.
void note_environment();

}  // namespace gputrace::shim
