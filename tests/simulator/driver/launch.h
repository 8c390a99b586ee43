// Loaded code, and launching it.
#pragma once

#include "common/back_door.h"
#include "driver/driver.h"
#include "driver/images.h"

struct CUfunc_st {
  CUmodule module = nullptr;
  CUcontext context = nullptr;
  int sm = 0;
  const std::string& name;
  const sim::Kernel& kernel;
  std::map<CUfunction_attribute, int> attributes;
};

namespace sim {

// modules.cpp. Checks a CUfunction; replaces a CUkernel with its function in the context, loading it if need be.
CUresult resolve_function(CUfunction& function, CUcontext context);

// launch.cpp
CUresult prepare_kernel(Work& work, CUcontext context, CUfunction function, const CUlaunchConfig& shape,
                        void** arguments, void** extra);
void set_next_kernel_body(KernelBody body);

// limits.cpp
CUresult check_launch_limits(CUfunction function, const CUlaunchConfig& shape);
// A cooperative launch needs all of its blocks to run at once.
CUresult check_cooperative_limit(CUfunction function, const CUlaunchConfig& shape);

}  // namespace sim
