// What every part of the stand-in driver shares: its lock, the visible devices, contexts and error reporting.
#pragma once

#include <cuda.h>

#include <mutex>
#include <set>
#include <vector>

#include "common/machine.h"

struct CUctx_st {
  CUdevice device = 0;
  bool primary = false;
  bool active = false;
  int references = 0;
  unsigned flags = 0;
  uint64_t id = 0;
  CUresult fault = CUDA_SUCCESS;  // Set when work fails on the GPU.
  bool fault_noticed = false;     // The host learns of it later; from then on every call returns it.
  int launches_since_fault = 0;
  std::set<CUcontext> peers;
  CUstream legacy_stream = nullptr;
};

namespace sim {

// The driver's tables are never destroyed: programs call CUDA from exit handlers and from threads that outlive main.
template <class T>
T& immortal() {
  return *new T();
}

extern std::mutex& driver_lock;

// By ordinal. Empty before cuInit.
const std::vector<const Gpu*>& visible_gpus();
CUresult initialisation_status();
inline bool is_device(CUdevice device) { return device >= 0 && device < static_cast<int>(visible_gpus().size()); }
inline const Gpu& gpu_of(CUdevice device) { return *visible_gpus()[device]; }
int attribute_of(const Gpu& gpu, CUdevice_attribute attribute);
bool can_be_peers(const Gpu& one, const Gpu& other);

CUcontext current_context();
bool is_context(CUcontext context);
CUresult check_context(CUcontext context);

enum class Needs { kNothing, kInit, kContext };

// Spans one API call: holds the lock, checks what the call needs, and hands any failure to the log callbacks.
class Call {
 public:
  Call(const char* name, Needs needs);
  ~Call();
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;

  CUresult status() const { return status_; }

 private:
  const char* name_;
  bool locked_ = false;
  CUresult status_ = CUDA_SUCCESS;
};

// Returns the error, noting it for the log.
CUresult fail(CUresult error);

// For outputs that the caller may leave out.
template <class T, class Value>
void store(T* output, Value value) {
  if (output) *output = value;
}

// For outputs that the caller must supply.
template <class T, class Value>
CUresult answer(T* output, Value value) {
  if (!output) return fail(CUDA_ERROR_INVALID_VALUE);
  *output = value;
  return CUDA_SUCCESS;
}

}  // namespace sim

// No exceptions: NVIDIA's driver throws none, and tools that watch for them would see ours.
#define TRY(expression)                                          \
  do {                                                           \
    if (const CUresult failure_ = (expression)) return failure_; \
  } while (false)

#define REQUIRE(condition, error)                           \
  do {                                                      \
    if (!(condition)) return sim::fail(CUDA_ERROR_##error); \
  } while (false)

#define ENTER(needs)                                  \
  const sim::Call call_(__func__, sim::Needs::needs); \
  TRY(call_.status())
