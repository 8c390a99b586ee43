// The shim defines every wrapped call, so the loader accepts a library that imports one which nothing else defines.
// The loader cannot be made to refuse it, so the shim says so.
#pragma once

namespace gputrace::shim {

// Among the libraries that were loaded since the last look. Call it outside any Note.
void look_for_missing_imports();
// For an import that was bound only at its first call.
[[gnu::cold]] void note_missing_call(const void* caller, const char* symbol);

}  // namespace gputrace::shim
