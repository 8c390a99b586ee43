// From the handles that launches carry to kernels, their modules and their parameters.
#pragma once

#include <span>

#include "shim/call/call.hpp"

namespace gputrace::shim {

// Only parameters large enough to hold a pointer are listed.
struct Parameter {
  uint16_t index;
  uint16_t offset;
  uint16_t size;
};

struct Layout {
  const Parameter* parameters;
  uint32_t count;
  bool known;
};

struct Kernel {
  enum class Handle : uint8_t { kStub, kFunction, kKernel, kEither };

  const char* name;
  const void* image;     // Of a registered fat binary; otherwise the module is already defined.
  const Layout* layout;  // Null until it has been asked for.
  wire::Id module;
  wire::Id id;     // Zero until it is first used.
  uint32_t epoch;  // unload_epoch and the number of module loads when this was learned.
  uint32_t loads;
  uint32_t parameter_bytes;
  int16_t device_plus_one;  // Of its first run; zero if it has had none.
  Handle handle_kind;
};

using KernelMap = WordMap<Kernel*, 1 << 16, Embedded>;
extern KernelMap kernels_by_handle;

Kernel* resolve_kernel(const void* handle);

// Null if the handle came from calls that the shim did not see.
inline Kernel* find_kernel(const void* handle) {
  Kernel* kernel = kernels_by_handle.find(word(handle));
  const wire::Id id = kernel != nullptr ? load_acquire(kernel->id) : 0;
  const bool ready = id != 0 && !is_stale(id) && kernel->epoch == unload_epoch.load(kRelaxed);
  return ready ? kernel : resolve_kernel(handle);
}

// For a handle whose kernel another tool has named.
Kernel* kernel_named(const void* handle, const char* name);

// These ask CUDA, so they are for handles that it has just accepted.
Kernel* adopt_kernel(const void* handle);
// For a kernel that was registered before the shim came, and whose launch reached the driver unseen.
Kernel* adopt_runtime_kernel(const void* handle, const Call& call);
// The runtime's cudaGetFuncBySymbol, for a launch that reached the driver unseen.
const void* function_of_stub(const void* stub, const Call& call);
const Layout* learn_layout(Kernel& kernel, const void* handle, Call& call);

struct RegisterFatBinary {
  const void* image;
  void always(void** handle) const;
};

struct RegisterFunction {
  void** binary;
  const void* stub;
  const char* name;
  void always() const;
};

template <class Handle>
constexpr Kernel::Handle kind_of(Handle*) {
  return std::is_same_v<Handle, CUfunction> ? Kernel::Handle::kFunction : Kernel::Handle::kKernel;
}

struct KernelOfStub {
  const void* out;
  const void* stub;
  Kernel::Handle kind;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
  void nested(int result) const;
};

struct LoadModule {
  const void* out;
  const void* image;
  const char* path = nullptr;
  void enter(Call& call) const;
  void leave(Call& call) const;
};

struct ModuleOfLibrary {
  const void* out;
  const void* library;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

struct FindKernel {
  const void* out;
  const void* owner;
  const char* name;
  Kernel::Handle kind;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
  void nested(int result) const;
};

struct FunctionOfKernel {
  const void* out;
  const void* kernel;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
  void nested(int result) const;
};

struct ListKernels {
  const void* out;
  unsigned count;
  const void* owner;
  static bool wanted(int) { return true; }
  void leave(Call& call) const;
};

// A question about a kernel. It loads the kernel, so it fails when there is no code for the GPU.
struct KernelQuery {
  const void* handle;
  static bool wanted(int) { return false; }
  void leave(Call& call) const;
};

}  // namespace gputrace::shim
