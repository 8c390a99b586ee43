// The driver's place for a profiler, and the calls that it reports there.
#pragma once

#include <cupti.h>

#include <atomic>

#include "common/back_door.h"
#include "driver/driver.h"

namespace sim {

extern std::atomic<const Profiler*> profiler;
bool set_profiler(const Profiler* candidate);

void report_call(const Profiler& listener, const char* name, const void* arguments, const CUresult* result,
                 CUfunction kernel);
// NVIDIA does not support calls from inside a profiler's callback, and says that they may hang. Here they abort.
void refuse_call_from_callback();

// Like ENTER(kInit) and then the body.
template <class Body>
CUresult profiled(const char* name, const void* arguments, CUfunction kernel, Body body) {
  const Profiler* listener = profiler;
  if (listener) report_call(*listener, name, arguments, nullptr, kernel);
  const CUresult result = [&] {
    const Call call(name, Needs::kInit);
    return call.status() != CUDA_SUCCESS ? call.status() : body();
  }();
  if (listener) report_call(*listener, name, arguments, &result, kernel);
  return result;
}

}  // namespace sim
