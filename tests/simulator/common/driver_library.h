// Finds the driver the way NVIDIA's libraries do, so that an interposer meets the same traffic.
#pragma once

#include <cudaTypedefs.h>
#include <dlfcn.h>

#include "common/back_door.h"

namespace sim {

struct DriverLibrary {
  void* handle = nullptr;
  PFN_cuGetProcAddress_v12000 resolver = nullptr;  // Null without a driver for CUDA 12 or later.

  void* resolve(const char* name, int version, bool per_thread = false) const {
    void* address = nullptr;
    CUdriverProcAddressQueryResult status{};
    resolver(name, &address, version, per_thread ? CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM : 0, &status);
    return address;
  }

  const BackDoor* back_door() const { return static_cast<const BackDoor*>(dlsym(handle, kBackDoorSymbol)); }
};

inline DriverLibrary open_driver_library() {
  DriverLibrary library{dlopen("libcuda.so.1", RTLD_NOW)};
  if (!library.handle) return library;
  library.resolver = reinterpret_cast<PFN_cuGetProcAddress_v12000>(dlsym(library.handle, "cuGetProcAddress_v2"));
  if (!library.resolver) return library;
  library.resolve("", 0);
  library.resolve("cuGetProcAddress", 11030);
  library.resolver = reinterpret_cast<PFN_cuGetProcAddress_v12000>(library.resolve("cuGetProcAddress", 12000));
  return library;
}

}  // namespace sim
