#include "shim/cuda/kernels.hpp"

#include <sys/mman.h>

#include "tracer/format/hash.hpp"
#include "tracer/inspect/device_code.hpp"

namespace gputrace::shim {

using KernelMap = WordMap<Kernel*, 1 << 16>;
PER_TRACE(KernelMap, kernels_by_handle);

namespace {

// A framework registers tens of thousands of kernels and launches a few, so registering only appends.
template <class Item, size_t kCapacity>
struct Registry {
  std::atomic<size_t> count;
  Item items[kCapacity];

  void add(const Item& item) {
    if (const size_t index = count.fetch_add(1, kRelaxed); index < kCapacity) items[index] = item;
  }
  std::span<const Item> all() const { return {items, std::min(count.load(), kCapacity)}; }
  // The newest, since a library may have been unloaded and another loaded in its place.
  const Item* find(const void* key) const {
    for (size_t index = all().size(); index-- > 0;) {
      if (items[index].key == key) return &items[index];
    }
    return nullptr;
  }
};

struct RegisteredBinary {
  const void* key;
  const void* image;
};

struct RegisteredFunction {
  const void* key;
  const void* binary;
  const char* name;
};

Registry<RegisteredBinary, 1 << 14> binaries;
Registry<RegisteredFunction, 1 << 18> functions;

struct Code {
  std::atomic<uint32_t> loads;
  WordMap<const void*, 1 << 15> stubs_by_handle;
  WordMap<Kernel::Handle, 1 << 15> handle_kinds;
  WordMap<wire::Id, 1 << 14> modules;  // By driver handle.
  WordMap<wire::Id, 1 << 15> defined;  // By content.
  Arena<8 << 20> arena;
};
PER_TRACE(Code, code);

constexpr Layout kUnknownLayout{};

template <class Record>
wire::Id define_once(const Record& record, std::string_view tail) {
  const uint64_t key = hash_text(tail, hash_text(bytes_of(&record), static_cast<uint64_t>(Record::kType)));
  wire::Id id = code.defined.find(key);
  if (id == 0) code.defined.set(key, id = session.writer.define(record, tail));
  return id;
}

wire::Id define_module(std::string_view image, const void* owner, const char* path) {
  const auto object = object_holding(owner);
  const CodeList codes = list_device_code(image);
  const wire::Module module{
      {}, object ? library_id(*object) : 0, path != nullptr ? text_id(path) : 0, is_fat_binary(image)};
  return define_once(module, bytes_of(codes.items().data(), codes.items().size()));
}

wire::Id define_module_file(const char* path, const void* caller) {
  const NoCancellation no_cancellation;
  const Descriptor file(open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  const off_t size = file ? lseek(file.get(), 0, SEEK_END) : 0;
  void* image = size > 0 ? mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0) : MAP_FAILED;
  if (image == MAP_FAILED) return define_module({}, caller, path);
  const wire::Id id = define_module({static_cast<const char*>(image), static_cast<size_t>(size)}, caller, path);
  munmap(image, size);
  return id;
}

Kernel* remember(const void* handle, Kernel kernel) {
  kernel.epoch = unload_epoch;
  kernel.loads = code.loads;
  Kernel* stored = code.arena.make<Kernel>();
  if (stored != nullptr) *stored = kernel;
  if (!kernels_by_handle.set(word(handle), stored) || stored == nullptr) session.writer.count_drop(wire::kDropHandle);
  return stored;
}

// The job may free the name, and the kernel may never be launched: so copy it, but do not define it yet.
const char* copy_name(const char* name) {
  const size_t length = strnlen(name, 16384);
  char* copy = code.arena.make<char>(length + 1);
  return copy == nullptr ? "" : static_cast<const char*>(memcpy(copy, name, length));
}

wire::Id define_kernel(const char* name, wire::Id module) {
  return define_once(wire::Kernel{{}, module, 0, wire::kNoDevice}, {name, strnlen(name, 16384)});
}

void record_query(Call& call, wire::Id kernel) {
  call.open(Kind::kKernelQuery, wire::Launch{.kernel = kernel, .stream_device = wire::kNoDevice});
}

// The runtime's cudaGetFuncBySymbol, for a launch that reached the driver unseen.
const void* function_of_stub(const void* stub, const Call& call) {
  const auto get =
      reinterpret_cast<decltype(&cudaGetFuncBySymbol)>(symbol_beside(call.entry.real, "cudaGetFuncBySymbol"));
  cudaFunction_t function = nullptr;
  return get != nullptr && call.result == 0 && get(&function, stub) == cudaSuccess ? function : nullptr;
}

template <class Handle>
void read_layout(CUresult (*query)(Handle, size_t, size_t*, size_t*), const void* handle, Layout& layout,
                 uint32_t& bytes) {
  Parameter parameters[256];
  uint32_t count = 0;
  for (size_t index = 0, offset = 0, size = 0; query != nullptr && count < std::size(parameters) && index < 4096;
       ++index) {
    const CUresult result = query(static_cast<Handle>(const_cast<void*>(handle)), index, &offset, &size);
    // The list ends with an invalid value. A handle of the other kind is an invalid handle.
    layout.known = result == CUDA_SUCCESS || result == CUDA_ERROR_INVALID_VALUE;
    if (result != CUDA_SUCCESS) break;
    bytes = offset + size;
    if (size >= sizeof(void*) && offset % sizeof(void*) == 0) {
      parameters[count++] = {static_cast<uint16_t>(index), static_cast<uint16_t>(offset), static_cast<uint16_t>(size)};
    }
  }
  Parameter* stored = code.arena.make<Parameter>(count);
  layout.known &= stored != nullptr;
  if (layout.known) layout = {std::copy_n(parameters, count, stored) - count, count, true};
}

}  // namespace

Kernel* resolve_kernel(const void* handle) {
  Kernel* kernel = kernels_by_handle.find(word(handle));
  // Unloading a library frees its stubs' addresses for other kernels. Driver handles are renamed as they are issued.
  if (kernel != nullptr && kernel->epoch != unload_epoch) {
    if (kernel->image != nullptr)
      kernel = nullptr;
    else
      kernel->epoch = unload_epoch;
  }
  if (kernel == nullptr) {
    const void* stub = code.stubs_by_handle.find(word(handle));
    const RegisteredFunction* function = functions.find(stub != nullptr ? stub : handle);
    const RegisteredBinary* binary = function != nullptr ? binaries.find(function->binary) : nullptr;
    if (binary == nullptr || !object_holding(function->name)) return nullptr;
    kernel = remember(handle,
                      {.name = function->name,
                       .image = binary->image,
                       .handle_kind = stub != nullptr ? code.handle_kinds.find(word(handle)) : Kernel::Handle::kStub});
    if (kernel == nullptr) return nullptr;
    kernel->module = define_module(image_at(binary->image), binary->image, nullptr);
  }
  if (kernel->id == 0 && kernel->name != nullptr) {
    const wire::Id id = define_kernel(kernel->name, kernel->module);
    store_release(kernel->id, id != 0 ? id : UINT32_MAX);
  }
  return kernel->name != nullptr ? kernel : nullptr;
}

Kernel* kernel_named(const void* handle, const char* name) {
  Kernel* known = find_kernel(handle);
  if (known != nullptr && strcmp(known->name, name) == 0) return known;
  const Kernel kernel{.name = copy_name(name), .handle_kind = Kernel::Handle::kEither};
  return remember(handle, kernel) != nullptr ? resolve_kernel(handle) : nullptr;
}

Kernel* adopt_kernel(const void* handle) {
  const auto function = static_cast<CUfunction>(const_cast<void*>(handle));
  const Kernel* listed = kernels_by_handle.find(word(handle));
  Kernel kernel{.module = listed != nullptr ? listed->module : 0, .handle_kind = Kernel::Handle::kEither};
  const char* name = nullptr;
  if (driver.function_name != nullptr && driver.function_name(&name, function) == CUDA_SUCCESS) {
    kernel.handle_kind = Kernel::Handle::kFunction;
    if (CUmodule module{}; kernel.module == 0 && driver.function_module != nullptr &&
                           driver.function_module(&module, function) == CUDA_SUCCESS) {
      kernel.module = code.modules.find(word(module));
    }
  } else if (driver.kernel_name != nullptr &&
             driver.kernel_name(&name, reinterpret_cast<CUkernel>(function)) == CUDA_SUCCESS) {
    kernel.handle_kind = Kernel::Handle::kKernel;
  }
  kernel.name = name != nullptr ? copy_name(name) : "";
  return remember(handle, kernel) != nullptr ? resolve_kernel(handle) : nullptr;
}

Kernel* adopt_runtime_kernel(const void* handle, const Call& call) {
  // What is no stub in a library is a cudaKernel_t, which is the driver's own handle.
  if (!object_holding(handle)) return adopt_kernel(handle);
  const void* function = driver.function_name != nullptr ? function_of_stub(handle, call) : nullptr;
  const char* name = nullptr;
  if (function != nullptr) driver.function_name(&name, static_cast<CUfunction>(const_cast<void*>(function)));
  const Kernel kernel{.name = name != nullptr ? copy_name(name) : "", .handle_kind = Kernel::Handle::kStub};
  return remember(handle, kernel) != nullptr ? resolve_kernel(handle) : nullptr;
}

const Layout* learn_layout(Kernel& kernel, const void* handle, Call& call) {
  Kernel::Handle kind = kernel.handle_kind;
  // The handle that the runtime gave the driver is the one that the driver is sure to know.
  if (const void* nested = this_thread.nested_kernel; nested != nullptr && nested != handle) {
    handle = nested;
    kind = Kernel::Handle::kEither;
  } else if (kind == Kernel::Handle::kStub) {
    if (nested == nullptr) handle = driver.function_parameter != nullptr ? function_of_stub(handle, call) : nullptr;
    kind = Kernel::Handle::kFunction;
  }
  Layout layout{};
  uint32_t bytes = 0;
  if (handle != nullptr && kind != Kernel::Handle::kKernel)
    read_layout(driver.function_parameter, handle, layout, bytes);
  // No parameters may also be how the driver refuses a handle of the other kind.
  if (const char* name = nullptr;
      kind == Kernel::Handle::kEither && layout.known && bytes == 0 && driver.function_name != nullptr) {
    layout.known = driver.function_name(&name, static_cast<CUfunction>(const_cast<void*>(handle))) == CUDA_SUCCESS;
  }
  if (handle != nullptr && !layout.known && kind != Kernel::Handle::kFunction)
    read_layout(driver.kernel_parameter, handle, layout, bytes);
  if (auto* record = kernel.id != UINT32_MAX ? session.writer.find<wire::Kernel>(kernel.id) : nullptr) {
    record->parameter_bytes = bytes;
    if (call.result == 0) record->device = call.event->device;
  }
  Layout* stored = layout.known ? code.arena.make<Layout>() : nullptr;
  if (stored != nullptr) *stored = layout;
  const Layout* result = stored != nullptr ? stored : &kUnknownLayout;
  if (call.result == 0) store_release(kernel.layout, result);
  return result;
}

uint32_t fat_binaries_in(const LoadedObject& object) {
  const auto all = binaries.all();
  return std::count_if(all.begin(), all.end(),
                       [&](const RegisteredBinary& binary) { return object.holds(word(binary.image)); });
}

void RegisterFatBinary::always(void** handle) const { binaries.add({handle, image}); }

void RegisterFunction::always() const { functions.add({stub, binary, name}); }

void KernelOfStub::leave(Call& call) const {
  nested(call.result);
  KernelQuery{stub}.leave(call);
}

void KernelOfStub::nested(int result) const {
  const uint64_t handle = result == 0 ? output_of(out) : 0;
  if (handle == 0 || handle == word(stub) || code.stubs_by_handle.find(handle) == stub) return;
  code.handle_kinds.set(handle, kind);
  code.stubs_by_handle.set(handle, stub);
  kernels_by_handle.set(handle, nullptr);
}

void LoadModule::enter(Call& call) const {
  ++code.loads;
  call.open(Kind::kModuleLoad, wire::ModuleLoad{});
}

void LoadModule::leave(Call& call) const {
  // Headers that the driver calls invalid cannot be trusted to say how much may be read.
  const bool trusted = call.result != cuda_result::kInvalidValue && call.result != cuda_result::kInvalidImage &&
                       call.result != cuda_result::kNotInitialised && call.result != cuda_result::kInvalidContext;
  const void* caller = call.entry.return_address;
  const wire::Id module = path != nullptr ? define_module_file(path, caller)
                                          : define_module(image_at(trusted ? image : nullptr),
                                                          object_holding(image) ? image : caller, nullptr);
  call.payload<wire::ModuleLoad>().module = module;
  if (call.result == 0) code.modules.set(output_of(out), module);
}

void ModuleOfLibrary::leave(Call& call) const {
  const wire::Id module = code.modules.find(word(library));
  if (call.result == 0)
    code.modules.set(output_of(out), module);
  else
    call.open(Kind::kModuleLoad, wire::ModuleLoad{module});
}

void FindKernel::leave(Call& call) const {
  if (name == nullptr) return;
  const wire::Id module = code.modules.find(word(owner));
  if (call.result != 0) return record_query(call, define_kernel(name, module));
  // Some clients look a kernel up before every launch. Until the next load, its handle cannot be reissued.
  const Kernel* known = kernels_by_handle.find(output_of(out));
  if (known != nullptr && known->name != nullptr && known->loads == code.loads && strcmp(known->name, name) == 0)
    return;
  remember(reinterpret_cast<void*>(output_of(out)), {.name = copy_name(name), .module = module, .handle_kind = kind});
}

// The handle may once have meant another kernel.
void FindKernel::nested(int result) const {
  if (result == 0) kernels_by_handle.set(output_of(out), nullptr);
}

void FunctionOfKernel::leave(Call& call) const {
  if (call.result != 0) return KernelQuery{kernel}.leave(call);
  const Kernel* source = kernels_by_handle.find(word(kernel));
  if (source == nullptr) source = resolve_kernel(kernel);
  if (source == nullptr) return nested(0);
  const Kernel* known = kernels_by_handle.find(output_of(out));
  if (known != nullptr && known->name == source->name && known->module == source->module) return;
  remember(reinterpret_cast<void*>(output_of(out)),
           {.name = source->image != nullptr ? copy_name(source->name) : source->name,
            .module = source->module,
            .handle_kind = Kernel::Handle::kFunction});
}

void FunctionOfKernel::nested(int result) const {
  if (result == 0) kernels_by_handle.set(output_of(out), nullptr);
}

void ListKernels::leave(Call& call) const {
  const wire::Id module = code.modules.find(word(owner));
  for (unsigned i = 0; call.result == 0 && i < count; ++i) {
    if (const void* handle = static_cast<const void* const*>(out)[i]) remember(handle, {.module = module});
  }
}

void KernelQuery::leave(Call& call) const {
  if (!call.failed()) return;
  const Kernel* kernel = find_kernel(handle);
  record_query(call, kernel != nullptr ? kernel->id : 0);
}

}  // namespace gputrace::shim
