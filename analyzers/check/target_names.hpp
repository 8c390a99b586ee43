// GPUs and drivers as people name them. Both functions throw InputError, which says what to type instead.
#pragma once

#include "analyzers/check/package.hpp"

namespace gputrace {

// "sm_120", "8.6", "RTX 5090", "gpu:a100:2", "ampere", "T4 or A100", or the lines of `nvidia-smi -L`. Each GPU once.
std::vector<TargetGpu> gpus_named(std::string_view text);

// "550.54.15", "R550", the CUDA version as "12.4" or "12040", or a line of nvidia-smi's that holds these.
TargetDriver driver_named(std::string_view text);

}  // namespace gputrace
