// The device code that a call needed.
#pragma once

#include "analyzers/model/process.hpp"

namespace gputrace {

struct DeviceCode {
  wire::Id kernel = 0;
  std::string owner;  // The path of the library or file that holds it; empty if unknown.
  std::vector<wire::Code> codes;
  bool is_fat_binary = false;

  std::string_view owner_name() const { return owner.empty() ? "the module" : base_name(owner); }
  // The code that the driver would choose: a cubin, or else the newest PTX.
  const wire::Code* best_for(int sm) const;
};

DeviceCode code_of_kernel(const Trace& trace, wire::Id kernel);
// Of a launch, a question about a kernel, or a module load.
DeviceCode code_of_call(const Trace& trace, const Event& call);

}  // namespace gputrace
