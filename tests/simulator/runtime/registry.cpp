#include "runtime/registry.h"

#include <mutex>
#include <unordered_map>
#include <vector>

namespace sim {
namespace {

struct ManagedVariable {
  void** host_pointer;
  const char* name;
};

struct FatBinary {
  void* wrapper;  // First: the handle that nvcc's code keeps points here.
  CUlibrary library = nullptr;
  std::vector<const void*> host_addresses;
  std::vector<ManagedVariable> managed_variables;
};

struct Symbol {
  FatBinary* owner;
  const char* name;
  CUkernel kernel = nullptr;
};

struct Registry {
  std::mutex lock;
  std::unordered_map<const void*, Symbol> symbols;
};

// Made on first use and never destroyed: registration runs in constructors, and its reverse in exit handlers.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

FatBinary* from_handle(void** handle) { return reinterpret_cast<FatBinary*>(handle); }

void add_symbol(void** handle, const void* host_address, const char* name) {
  const std::lock_guard hold(registry().lock);
  registry().symbols.insert({host_address, {from_handle(handle), name}});
  from_handle(handle)->host_addresses.push_back(host_address);
}

cudaError_t load(FatBinary& binary) {
  if (binary.library) return cudaSuccess;
  CUlibraryOption option = CU_LIBRARY_BINARY_IS_PRESERVED;
  void* value = &option;
  return report(driver().LibraryLoadData(&binary.library, binary.wrapper, nullptr, nullptr, 0, &option, &value, 1));
}

}  // namespace

cudaError_t find_kernel(const void* stub_or_kernel, CUkernel& kernel) {
  TRY(initialise());
  REQUIRE(stub_or_kernel, InvalidDeviceFunction);
  const std::lock_guard hold(registry().lock);
  const auto found = registry().symbols.find(stub_or_kernel);
  if (found == registry().symbols.end()) {
    kernel = static_cast<CUkernel>(const_cast<void*>(stub_or_kernel));
    return cudaSuccess;
  }
  Symbol& symbol = found->second;
  if (!symbol.kernel) {
    TRY(load(*symbol.owner));
    TRY(driver().LibraryGetKernel(&symbol.kernel, symbol.owner->library, symbol.name));
  }
  kernel = symbol.kernel;
  return cudaSuccess;
}

cudaError_t find_variable(const void* host_variable, CUdeviceptr& address, size_t& size) {
  TRY(use_context());
  const std::lock_guard hold(registry().lock);
  const auto found = registry().symbols.find(host_variable);
  REQUIRE(found != registry().symbols.end(), InvalidSymbol);
  TRY(load(*found->second.owner));
  return report(driver().LibraryGetGlobal(&address, &size, found->second.owner->library, found->second.name));
}

extern "C" {

void** __cudaRegisterFatBinary(void* wrapper) { return &(new FatBinary{wrapper})->wrapper; }

void __cudaRegisterFatBinaryEnd(void**) {}

void __cudaRegisterFunction(void** handle, const char* stub, char*, const char* name, int, uint3*, uint3*, dim3*, dim3*,
                            int*) {
  add_symbol(handle, stub, name);
}

void __cudaRegisterVar(void** handle, char* host_variable, char*, const char* name, int, size_t, int, int) {
  add_symbol(handle, host_variable, name);
}

void __cudaRegisterManagedVar(void** handle, void** host_pointer, char*, const char* name, int, size_t, int, int) {
  from_handle(handle)->managed_variables.push_back({host_pointer, name});
}

// Called before the host first touches a __managed__ variable.
char __cudaInitModule(void** handle) {
  if (use_context() != cudaSuccess) return 0;
  const std::lock_guard hold(registry().lock);
  FatBinary& binary = *from_handle(handle);
  if (load(binary) != cudaSuccess) return 0;
  for (const auto& [host_pointer, name] : binary.managed_variables) {
    if (report(driver().LibraryGetManaged(as<CUdeviceptr>(host_pointer), nullptr, binary.library, name))) return 0;
  }
  return 1;
}

void __cudaUnregisterFatBinary(void** handle) {
  const std::lock_guard hold(registry().lock);
  FatBinary* binary = from_handle(handle);
  for (const void* address : binary->host_addresses) {
    const auto found = registry().symbols.find(address);
    if (found != registry().symbols.end() && found->second.owner == binary) registry().symbols.erase(found);
  }
  if (binary->library) driver().LibraryUnload(binary->library);
  delete binary;
}

}  // extern "C"
}  // namespace sim
