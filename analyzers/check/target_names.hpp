// GPUs and drivers as people name them. Both functions throw InputError, which says what to type instead.
#pragma once

#include "analyzers/check/package.hpp"

namespace gputrace {

// "sm_120", "8.6", "RTX 5090", "gpu:a100:2". A generation, such as "ampere", may give several.
std::vector<TargetGpu> gpus_named(std::string_view text);

// "550.54.15", "R550", or the CUDA version that nvidia-smi shows, "12.4".
TargetDriver driver_named(std::string_view text);

}  // namespace gputrace
