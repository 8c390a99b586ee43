// Changes to CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER.
#pragma once

namespace gputrace::shim {

// At the first use of a GPU after a change: notes whether the process started children in between.
void settle_mask_change();

}  // namespace gputrace::shim
