// How NVTX comes to find the shim.
//
// NVTX 3 is compiled into each library that uses it, with hidden symbols, so there is nothing to interpose. At its
// first call it reads NVTX_INJECTION64_PATH, opens that library and looks up an entry point. If the variable is unset,
// the shim answers these two questions, and only to NVTX: the environment and the shim's exports show nothing.
#pragma once

namespace gputrace::shim::nvtx {

// Whether this dlsym call is NVTX asking the shim for its entry point.
bool asks_for_tool(void* handle, const char* name);
// Stands in for that dlsym call.
void* tool_entry(void* handle, const char* name);

}  // namespace gputrace::shim::nvtx
