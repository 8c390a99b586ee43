#include "shim/cuda/kernels.hpp"

#include <sys/mman.h>

#include "shim/process/registrations.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/inspect/device_code.hpp"

namespace gputrace::shim {

PER_TRACE(KernelMap, kernels_by_handle);

namespace {

struct Code {
  std::atomic<uint32_t> loads;
  WordMap<const void*, 1 << 15> stubs_by_handle;
  WordMap<Kernel::Handle, 1 << 15> handle_kinds;
  WordMap<wire::Id, 1 << 14> modules;  // By driver handle.
  KnownIds<1 << 15> defined;           // By content.
  Arena<8 << 20> arena;
};
PER_TRACE(Code, code);

constexpr Layout kUnknownLayout{};

template <class Record>
wire::Id define_once(const Record& record, std::string_view tail) {
  const uint64_t key = hash_text(tail, hash_text(bytes_of(&record), static_cast<uint64_t>(Record::kType)));
  return code.defined.find_or(key, [&] { return define(record, tail); });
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

// When the tables are full, the kernel is looked up again at each launch. This holds the result until the thread's next
// launch.
[[gnu::tls_model("initial-exec")]] constinit thread_local Kernel unlisted_kernel{};

Kernel& remember(const void* handle, Kernel kernel) {
  kernel.epoch = unload_epoch;
  kernel.loads = code.loads;
  Kernel* stored = code.arena.make<Kernel>();
  if (stored != nullptr) *stored = kernel;
  if (kernels_by_handle.set(word(handle), stored) && stored != nullptr) return *stored;
  session.writer.count_drop(wire::kDropHandle);
  return unlisted_kernel = kernel;
}

// The job may free the name, and the kernel may never be launched: so copy it, but do not define it yet.
Kernel& remember_with_name(const void* handle, Kernel kernel, const char* name) {
  const size_t length = strnlen(name, 16384);
  char* copy = code.arena.make<char>(length + 1);
  // Without room for the name there is none for the kernel either, so this pointer is used only during the call.
  kernel.name = copy != nullptr ? static_cast<const char*>(memcpy(copy, name, length)) : name;
  return remember(handle, kernel);
}

wire::Id define_kernel(const Kernel& kernel) {
  return define_once(wire::Kernel{{}, kernel.module, kernel.parameter_bytes, kernel.device_plus_one - 1},
                     {kernel.name, strnlen(kernel.name, 16384)});
}

Kernel* with_id(Kernel& kernel) {
  if (kernel.name == nullptr) return nullptr;
  if (kernel.id != 0 && !is_stale(kernel.id)) return &kernel;
  if (kernel.image != nullptr && (kernel.module == 0 || is_stale(kernel.module)))
    kernel.module = define_module(image_at(kernel.image), kernel.image, nullptr);
  const wire::Id id = define_kernel(kernel);
  store_release(kernel.id, id != 0 ? id : UINT32_MAX);
  return &kernel;
}

void record_query(Call& call, wire::Id kernel) {
  call.open(Kind::kKernelQuery, wire::Launch{.kernel = kernel, .stream_device = wire::kNoDevice});
}

template <class Handle>
void read_layout(CUresult (*query)(Handle, size_t, size_t*, size_t*), CUresult (*query_count)(Handle, size_t*),
                 const void* handle, Layout& layout, uint32_t& bytes) {
  const auto typed = static_cast<Handle>(const_cast<void*>(handle));
  // An older driver cannot count parameters. There the end of the list shows only as an error, which the driver logs.
  size_t total = 4096;
  if (query_count != nullptr) layout.known = query_count(typed, &total) == CUDA_SUCCESS;
  if (query_count != nullptr && !layout.known) return;
  Parameter parameters[256];
  uint32_t count = 0;
  for (size_t index = 0, offset = 0, size = 0; query != nullptr && count < std::size(parameters) && index < total;
       ++index) {
    const CUresult result = query(typed, index, &offset, &size);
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

const void* function_of_stub(const void* stub, const Call& call) {
  const auto get =
      reinterpret_cast<decltype(&cudaGetFuncBySymbol)>(symbol_beside(call.entry.real, "cudaGetFuncBySymbol"));
  cudaFunction_t function = nullptr;
  return get != nullptr && get(&function, stub) == cudaSuccess ? function : nullptr;
}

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
    const std::optional<RegisteredKernel> registered = registered_kernel(stub != nullptr ? stub : handle);
    if (!registered) return nullptr;
    kernel = &remember(handle,
                       {.name = registered->name,
                        .image = registered->image,
                        .handle_kind = stub != nullptr ? code.handle_kinds.find(word(handle)) : Kernel::Handle::kStub});
  }
  return with_id(*kernel);
}

Kernel* kernel_named(const void* handle, const char* name) {
  Kernel* known = find_kernel(handle);
  if (known != nullptr && strcmp(known->name, name) == 0) return known;
  return with_id(remember_with_name(handle, {.handle_kind = Kernel::Handle::kEither}, name));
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
  return with_id(remember_with_name(handle, kernel, name != nullptr ? name : ""));
}

Kernel* adopt_runtime_kernel(const void* handle, const Call& call) {
  // A handle that is not a host stub inside some library must be a cudaKernel_t, which is the driver's own handle.
  if (!object_holding(handle)) return adopt_kernel(handle);
  const void* function = driver.function_name != nullptr && call.result == 0 ? function_of_stub(handle, call) : nullptr;
  const char* name = nullptr;
  if (function != nullptr) driver.function_name(&name, static_cast<CUfunction>(const_cast<void*>(function)));
  return with_id(remember_with_name(handle, {.handle_kind = Kernel::Handle::kStub}, name != nullptr ? name : ""));
}

const Layout* learn_layout(Kernel& kernel, const void* handle, Call& call) {
  Kernel::Handle kind = kernel.handle_kind;
  // Ask about the handle that the runtime passed to the driver, since the driver is sure to know that one.
  if (const void* nested = this_thread.nested_kernel; nested != nullptr && nested != handle) {
    handle = nested;
    kind = Kernel::Handle::kEither;
  } else if (kind == Kernel::Handle::kStub) {
    if (nested == nullptr)
      handle = driver.function_parameter != nullptr && call.result == 0 ? function_of_stub(handle, call) : nullptr;
    kind = Kernel::Handle::kFunction;
  }
  Layout layout{};
  uint32_t bytes = 0;
  if (handle != nullptr && kind != Kernel::Handle::kKernel)
    read_layout(driver.function_parameter, driver.function_parameter_count, handle, layout, bytes);
  // The driver also reports no parameters when it is given a CUkernel for a CUfunction, or the reverse.
  if (const char* name = nullptr;
      kind == Kernel::Handle::kEither && layout.known && bytes == 0 && driver.function_name != nullptr) {
    layout.known = driver.function_name(&name, static_cast<CUfunction>(const_cast<void*>(handle))) == CUDA_SUCCESS;
  }
  if (handle != nullptr && !layout.known && kind != Kernel::Handle::kFunction)
    read_layout(driver.kernel_parameter, driver.kernel_parameter_count, handle, layout, bytes);
  kernel.parameter_bytes = bytes;
  if (call.result == 0) kernel.device_plus_one = static_cast<int16_t>(call.event->device + 1);
  if (auto* record = session.writer.find<wire::Kernel>(kernel.id)) {
    record->parameter_bytes = bytes;
    if (call.result == 0) record->device = call.event->device;
  } else if (const wire::Id id = wire::is_late(kernel.id) ? define_kernel(kernel) : 0) {
    store_release(kernel.id, call.payload<wire::Launch>().kernel = id);
  }
  Layout* stored = layout.known ? code.arena.make<Layout>() : nullptr;
  if (stored != nullptr) *stored = layout;
  const Layout* result = stored != nullptr ? stored : &kUnknownLayout;
  if (call.result == 0) store_release(kernel.layout, result);
  return result;
}

void RegisterFatBinary::always(void** handle) const { register_binary(handle, image); }

void RegisterFunction::always() const { register_function(stub, binary, name); }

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
  if (call.result != 0) return record_query(call, define_kernel({.name = name, .module = module}));
  // Some clients look a kernel up before every launch. Until the next load, its handle cannot be reissued.
  const Kernel* known = kernels_by_handle.find(output_of(out));
  if (known != nullptr && known->name != nullptr && known->loads == code.loads && strcmp(known->name, name) == 0)
    return;
  remember_with_name(reinterpret_cast<void*>(output_of(out)), {.module = module, .handle_kind = kind}, name);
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
  const void* handle = reinterpret_cast<void*>(output_of(out));
  const Kernel function{.name = source->name, .module = source->module, .handle_kind = Kernel::Handle::kFunction};
  // A registered name is freed when its library is unloaded.
  if (source->image != nullptr)
    remember_with_name(handle, function, source->name);
  else
    remember(handle, function);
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
