// The thread of `gputrace run` that keeps evidence of the host, which a job that hangs or is killed cannot take itself.
#pragma once

#include <thread>

#include "tools/watch/child_record.hpp"
#include "tools/watch/gpu_listener.hpp"
#include "tools/watch/sighting_keeper.hpp"
#include "tracer/inspect/kernel_log.hpp"

namespace gputrace {

class HostWatcher {
 public:
  HostWatcher(const GpuListener& listener, ChildRecord& record, const SightingKeeper& sightings);

  // For a job that has failed or is about to be ended. Waits a second at most for the GPUs.
  void look_closely();
  void finish();

 private:
  void watch(const std::stop_token& stop);
  void look();
  void look_at_links();
  void note(const GpuListener::News& news);

  const GpuListener& listener_;
  ChildRecord& record_;
  const SightingKeeper& sightings_;
  KernelLog log_;
  bool knows_links_ = false;
  std::mutex mutex_;
  std::jthread thread_;
};

}  // namespace gputrace
