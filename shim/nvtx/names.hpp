// The names of NVTX ranges, within a budget: jobs put step numbers in them, so there may be no end of new ones.
#pragma once

#include "tracer/format/layout.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim::nvtx {

using Name = FixedText<201>;

std::string_view name_from(const char* text);
// In UTF-8.
Name name_from(const wchar_t* text);

// Once the budget is mostly spent, "step 1234" is kept as "step #". Zero if even that has no room.
wire::Id name_id(std::string_view name);

// A handle that outlives the caller's text, a fork and the start of recording. Null if there is no room.
const void* register_name(std::string_view name);
// Empty if the handle is not one of ours.
std::string_view registered_name(const void* handle);

}  // namespace gputrace::shim::nvtx
