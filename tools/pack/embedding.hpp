// The reader of a pack may not have the job's sources, so what a report needs of them travels with it.
#pragma once

#include "tracer/reader/trace.hpp"

namespace gputrace {

// The user's own Python lines.
void embed_source_lines(Trace& trace);
// The loops and branches around the frames that say why ranks part. These hold no text.
void embed_source_blocks(Trace& trace);

}  // namespace gputrace
