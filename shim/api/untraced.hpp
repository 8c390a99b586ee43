// Entry points that the shim cannot wrap. A runtime looks up every one that it knows, so only a call makes a gap.
#pragma once

namespace gputrace::shim {

void note_untraced(const char* name);
// What to hand out in place of `real`: it notes its first call, and passes each one on.
void* behind_tripwire(const char* name, void* real);

}  // namespace gputrace::shim
