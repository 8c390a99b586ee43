// Loading the driver, versions, and the last error.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "common/driver_library.h"
#include "common/errors.h"
#include "runtime/runtime.h"

namespace sim {
namespace {

constexpr int kFirstPerThreadVersion = 7000;

DriverLibrary driver_library;
DriverCalls legacy_calls;
DriverCalls per_thread_calls;
int driver_version = 0;
thread_local cudaError_t last_error = cudaSuccess;

int needs_newer_driver() { return cudaErrorCallRequiresNewerDriver; }

const BackDoor* private_route() {
#ifdef SIM_SHARED_RUNTIME
  if (std::getenv("SIMULATE_PRIVATE_RUNTIME")) return driver_library.back_door();
#endif
  return nullptr;
}

void* find_call(const char* name, int version, bool per_thread) {
  static const BackDoor* const back_door = private_route();
  void* address = driver_library.resolve(name, version, per_thread);
  if (back_door) address = back_door->resolve(name, version, per_thread);
  return address ? address : reinterpret_cast<void*>(needs_newer_driver);
}

void find_calls() {
#define FIND(name, version)                   \
  per_thread_calls.name = legacy_calls.name = \
      reinterpret_cast<PFN_cu##name##_v##version>(find_call("cu" #name, version, false));
#define FIND_BOTH(name, version)                                       \
  FIND(name, version)                                                  \
  per_thread_calls.name = reinterpret_cast<PFN_cu##name##_v##version>( \
      find_call("cu" #name, std::max(version, kFirstPerThreadVersion), true));
  SIM_DRIVER_CALLS(FIND, FIND_BOTH)
#undef FIND
#undef FIND_BOTH
}

cudaError_t refuse_driver() {
  dlclose(std::exchange(driver_library, {}).handle);
  return cudaErrorInsufficientDriver;
}

cudaError_t load_driver() {
  driver_library = open_driver_library();
  if (!driver_library.handle) return cudaErrorInsufficientDriver;
  void* get_version = dlsym(driver_library.handle, "cuDriverGetVersion");
  if (get_version) reinterpret_cast<PFN_cuDriverGetVersion_v2020>(get_version)(&driver_version);
  if (!driver_library.resolver) return refuse_driver();
  // NVIDIA's runtime, too, makes its requests before it turns the driver down. Any of the same major release will do.
  find_calls();
  if (driver_version / 1000 < CUDART_VERSION / 1000) return refuse_driver();
  return static_cast<cudaError_t>(legacy_calls.Init(0));
}

}  // namespace

const DriverCalls& driver() { return sim_per_thread_default_stream ? per_thread_calls : legacy_calls; }

cudaError_t initialise() {
  static const cudaError_t result = load_driver();
  return result;
}

cudaError_t report(int result) {
  const auto error = static_cast<cudaError_t>(result);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

extern "C" {

cudaError_t cudaPeekAtLastError() {
  TRY(initialise());
  return last_error;
}

cudaError_t cudaGetLastError() {
  TRY(initialise());
  return std::exchange(last_error, cudaSuccess);
}

const char* cudaGetErrorName(cudaError_t code) {
  const ErrorText* error = find_error(code);
  return error ? error->runtime_name : "unrecognized error code";
}

const char* cudaGetErrorString(cudaError_t code) {
  initialise();
  const ErrorText* error = find_error(code);
  return error ? error->text : "unrecognized error code";
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  REQUIRE(version, InvalidValue);
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  REQUIRE(version, InvalidValue);
  initialise();
  *version = driver_version;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned version,
                                             unsigned long long flags, cudaDriverEntryPointQueryResult* status) {
  TRY(initialise());
  if (flags == cudaEnableDefault && sim_per_thread_default_stream) flags = cudaEnablePerThreadDefaultStream;
  CUdriverProcAddressQueryResult found{};
  TRY(driver_library.resolver(name, address, static_cast<int>(version), flags, &found));
  if (status) *status = static_cast<cudaDriverEntryPointQueryResult>(found);
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPoint(const char* name, void** address, unsigned long long flags,
                                    cudaDriverEntryPointQueryResult* status) {
  return cudaGetDriverEntryPointByVersion(name, address, CUDART_VERSION, flags, status);
}

cudaError_t cudaProfilerStart() { return report(use_context()); }
cudaError_t cudaProfilerStop() { return report(use_context()); }

}  // extern "C"
}  // namespace sim
