// Notices that a job has loaded a CPU-only framework. Such a job makes no CUDA call, and so leaves no trace.
#pragma once

#include <thread>

#include "analyzers/describe/cpu_builds.hpp"

namespace gputrace {

class FrameworkLookout {
 public:
  // Reads the memory maps of the process and its descendants for two minutes, or until one has loaded the driver.
  explicit FrameworkLookout(int pid);

  // Call once the job has ended. Nothing if any part of it had CUDA.
  std::optional<CpuOnlyBuild> finish();
  // After finish(). A driver that joins a running Ray cluster makes no CUDA call either.
  bool saw_ray() const { return saw_ray_; }

 private:
  // Returns false once looking again cannot change the answer.
  bool look_at(int pid, int depth);

  std::optional<CpuOnlyBuild> found_;
  bool saw_ray_ = false;
  std::jthread thread_;
};

}  // namespace gputrace
