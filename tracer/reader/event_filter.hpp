// A job repeats itself, but the times, sequence numbers and digests in its events do not. Without them, the events of a
// serialised trace compress to almost nothing.
#pragma once

#include <string>

namespace gputrace {

// Zeroes what can be predicted, and moves the times to the end, as differences.
void filter_events(std::string& trace);
// Undoes that. False if the bytes are damaged.
bool restore_events(std::string& trace);

}  // namespace gputrace
