// The versions of the frameworks that the job has imported. Needs the GIL.
#pragma once

namespace gputrace::shim {

// Records each once.
void note_packages();

}  // namespace gputrace::shim
