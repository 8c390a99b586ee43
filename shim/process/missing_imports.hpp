// The shim defines every wrapped call, so the loader accepts a library that imports one which no real library defines.
// The loader cannot be made to refuse that library, so the shim reports the missing symbol.
#pragma once

namespace gputrace::shim {

// Checks the libraries that were loaded since the last call. Call it outside any Note.
void look_for_missing_imports();
// For an import that was bound only at its first call.
[[gnu::cold]] void note_missing_call(const void* caller, const char* symbol);

}  // namespace gputrace::shim
