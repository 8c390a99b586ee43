// A process of `gputrace run` that hears of Xids through NVML, which needs no root. A sick GPU can hold NVML's caller
// for good, so that is neither the job nor its wrapper, and nobody ever waits for this process.
#pragma once

#include <chrono>
#include <optional>

#include "tracer/inspect/small_file.hpp"
#include "tracer/values/host_facts.hpp"

namespace gputrace {

class GpuListener {
 public:
  struct News {
    enum class Kind { kXid, kHealth, kClocks, kThatIsAll };
    Kind kind;
    KernelEvent xid;
    GpuHealth health;
    GpuClocks clocks;
  };

  // Forks, so call it before there are threads. The process ends with this object, or at once if there is no NVML.
  GpuListener();

  // It answers with the Xids so far, each GPU's health, and kThatIsAll.
  void ask_for_health() const;
  // Nothing if none comes in time, or the process has ended.
  std::optional<News> next(std::chrono::milliseconds patience) const;

 private:
  std::optional<Descriptor> socket_;
};

}  // namespace gputrace
