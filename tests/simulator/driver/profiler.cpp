#include "driver/profiler.h"

#include <cstdio>
#include <cstdlib>

#include "driver/launch.h"

namespace sim {

std::atomic<const Profiler*> profiler = nullptr;

namespace {
thread_local bool in_callback = false;
}

bool set_profiler(const Profiler* candidate) {
  const Profiler* none = nullptr;
  return candidate ? profiler.compare_exchange_strong(none, candidate) : profiler.exchange(nullptr) != nullptr;
}

void report_call(const Profiler& listener, const char* name, const void* arguments, const CUresult* result,
                 CUfunction kernel) {
  CUcontext context = initialisation_status() == CUDA_SUCCESS ? current_context() : nullptr;
  const char* kernel_name = nullptr;
  if (kernel && context) {
    const Call call(name, Needs::kInit);
    if (resolve_function(kernel, context) == CUDA_SUCCESS) kernel_name = kernel->name.c_str();
  }
  in_callback = true;
  listener.call(name, arguments, result, context, kernel_name);
  in_callback = false;
}

void refuse_call_from_callback() {
  if (!profiler.load(std::memory_order_relaxed) || !in_callback) return;
  std::fputs("simulated driver: CUDA was called from inside a profiler's callback\n", stderr);
  std::abort();
}

}  // namespace sim
