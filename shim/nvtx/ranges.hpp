// Records the edges of NVTX ranges.
#pragma once

#include "shim/nvtx/abi.hpp"

namespace gputrace::shim::nvtx {

// Called by each copy of NVTX, of which every library has its own. Zero leaves that copy without a tool.
int attach(GetExportTable get_export_table);

}  // namespace gputrace::shim::nvtx
