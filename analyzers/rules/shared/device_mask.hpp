// CUDA_VISIBLE_DEVICES as its author meant it.
#pragma once

#include <string>
#include <vector>

#include "analyzers/model/devices.hpp"

namespace gputrace {

struct MaskReading {
  std::vector<std::string> meant;  // The entries, in the plain form that CUDA reads.
  std::string problem;             // Why CUDA may read it otherwise; empty if it is well formed.
  bool only_surplus = false;       // The only problem is trailing numbers of GPUs that do not exist.
};

// `physical` may be empty if the machine's GPUs are unknown.
MaskReading read_mask(std::string_view mask, const std::vector<Device>& physical);

// Whether the mask hides all GPUs on purpose.
bool hides_all(std::string_view mask);

}  // namespace gputrace
