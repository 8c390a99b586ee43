// The driver's own error messages. Most are about errors that a library expects, so they are held back until one of the
// job's calls fails for the first time.
#pragma once

#include <string_view>

namespace gputrace::shim {

void hold_driver_message(std::string_view message);
void write_held_driver_messages();

}  // namespace gputrace::shim
