// NCCL's own use of CUDA, through its embedded runtime and through driver entry points.
#include <cudaTypedefs.h>
#include <dlfcn.h>

#include <utility>

#include "common/embedded_kernels.h"
#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

constexpr size_t kGranularity = 2 * kMiB;

template <class Function>
Function entry_point(const char* name, unsigned version) {
  void* address = nullptr;
  cudaGetDriverEntryPointByVersion(name, &address, version, cudaEnableDefault, nullptr);
  return reinterpret_cast<Function>(address);
}

#define ENTRY_POINT(name, version) \
  PFN_cu##name##_v##version name = entry_point<PFN_cu##name##_v##version>("cu" #name, version)

struct EntryPoints {
  ENTRY_POINT(CtxGetCurrent, 4000);
  ENTRY_POINT(CtxSetCurrent, 4000);
  ENTRY_POINT(LaunchKernelEx, 11060);
  ENTRY_POINT(MemAddressFree, 10020);
  ENTRY_POINT(MemAddressReserve, 10020);
  ENTRY_POINT(MemCreate, 10020);
  ENTRY_POINT(MemExportToShareableHandle, 10020);
  ENTRY_POINT(MemGetAddressRange, 3020);
  ENTRY_POINT(MemImportFromShareableHandle, 10020);
  ENTRY_POINT(MemMap, 10020);
  ENTRY_POINT(MemRelease, 10020);
  ENTRY_POINT(MemSetAccess, 10020);
  ENTRY_POINT(MemUnmap, 10020);
};

// Only for use after a runtime call has succeeded.
const EntryPoints& cu() {
  static const EntryPoints entry_points;
  return entry_points;
}

// Switches to the communicator's GPU for a while, and lifts the bans of the application's stream captures.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    cu().CtxGetCurrent(&original_);
    cudaThreadExchangeStreamCaptureMode(&mode_);
    result_ = from_cuda(cudaSetDevice(device));
  }
  ~DeviceScope() {
    cudaThreadExchangeStreamCaptureMode(&mode_);
    cu().CtxSetCurrent(original_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

  ncclResult_t result() const { return result_; }

 private:
  CUcontext original_ = nullptr;
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
  ncclResult_t result_ = ncclSuccess;
};

// Consumes the handle.
ncclResult_t map(CUmemGenericAllocationHandle handle, size_t size, int device, Mapping& mapping) {
  CUdeviceptr address = 0;
  TRY_CUDA(cu().MemAddressReserve(&address, size, kGranularity, 0, 0));
  TRY_CUDA(cu().MemMap(address, size, 0, handle, 0));
  mapping = {address, size};
  TRY_CUDA(cu().MemRelease(handle));
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, device}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  return from_cuda(cu().MemSetAccess(address, size, &access, 1));
}

ncclResult_t allocate(size_t size, int device, Mapping& mapping, int* shared_file) {
  const CUmemAllocationProp properties{
      CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, {CU_MEM_LOCATION_TYPE_DEVICE, device}};
  CUmemGenericAllocationHandle handle = 0;
  TRY_CUDA(cu().MemCreate(&handle, size, &properties, 0));
  if (shared_file) TRY_CUDA(cu().MemExportToShareableHandle(shared_file, handle, properties.requestedHandleTypes, 0));
  return map(handle, size, device, mapping);
}

ncclResult_t unmap(Mapping mapping) {
  if (!mapping.address) return ncclSuccess;
  TRY_CUDA(cu().MemUnmap(mapping.address, mapping.size));
  return from_cuda(cu().MemAddressFree(mapping.address, mapping.size));
}

// Polls an event of NCCL's own after launches. It says nothing about whether a collective has finished.
void run_proxy(const ncclComm& comm) {
  const DeviceScope scope(comm.device);
  for (int seen = 0; !comm.aborted; usleep(10000)) {
    if (std::exchange(seen, comm.launches) != comm.launches) cudaEventQuery(comm.proxy_event);
  }
}

const void* kernel_for(const Operation& operation) {
  static const void* const generic = register_kernel("_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorageILm4096EE");
  static const void* const send_recv = register_kernel("_Z22ncclDevKernel_SendRecv24ncclDevKernelArgsStorageILm4096EE");
  return operation.is_point_to_point() ? send_recv : generic;
}

ncclResult_t launch_kernel(const Communicator& comm, const std::vector<Operation>& operations, cudaStream_t stream,
                           bool capturing) {
  cudaFunction_t function = nullptr;
  TRY_CUDA(cudaGetFuncBySymbol(&function, kernel_for(operations[0])));
  // Shorter than the kernel's declared parameter, as NCCL's usually is.
  struct {
    CUdeviceptr own_buffer;
    CUdeviceptr peer_buffer;
    const void* input;
    void* output;
    size_t count;
  } arguments{comm->own_buffer.address, comm->peer_buffer.address, operations[0].input, operations[0].output,
              operations[0].count};
  size_t size = sizeof arguments;
  void* extra[] = {CU_LAUNCH_PARAM_BUFFER_POINTER, &arguments, CU_LAUNCH_PARAM_BUFFER_SIZE, &size, CU_LAUNCH_PARAM_END};
  const CUlaunchConfig shape{2, 1, 1, 512, 1, 1, 0, stream};
  back_door().set_next_kernel_body(make_kernel_body(comm, operations, capturing));
  const CUresult result = cu().LaunchKernelEx(&shape, function, nullptr, extra);
  back_door().set_next_kernel_body({});
  return from_cuda(result);
}

ncclResult_t make_wait(cudaStream_t waiter, cudaStream_t awaited) {
  cudaEvent_t event = nullptr;
  TRY_CUDA(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  TRY_CUDA(cudaEventRecord(event, awaited));
  TRY_CUDA(cudaStreamWaitEvent(waiter, event, 0));
  return from_cuda(cudaEventDestroy(event));
}

ncclResult_t is_capturing(cudaStream_t stream, bool& capturing) {
  cudaStreamCaptureStatus status{};
  TRY_CUDA(cudaStreamIsCapturing(stream, &status));
  capturing = status != cudaStreamCaptureStatusNone;
  return ncclSuccess;
}

}  // namespace

const BackDoor& back_door() {
  static const auto* const door =
      static_cast<const BackDoor*>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), kBackDoorSymbol));
  return *door;
}

ncclResult_t acquire_resources(ncclComm& comm) {
  back_door();  // Now, because dlopen must not run under the driver's lock.
  const DeviceScope scope(comm.device);
  TRY(scope.result());
  Member& self = comm.fabric.member(comm.rank);
  cudaDeviceProp properties;
  TRY_CUDA(cudaGetDeviceProperties(&properties, comm.device));
  std::memcpy(self.gpu_uuid.data(), &properties.uuid, self.gpu_uuid.size());
  TRY(allocate(kBufferSize, comm.device, comm.own_buffer, &self.buffer_file));
  TRY_CUDA(cudaStreamCreateWithFlags(&comm.proxy_stream, cudaStreamNonBlocking));
  TRY_CUDA(cudaEventCreateWithFlags(&comm.proxy_event, cudaEventDisableTiming));
  TRY_CUDA(cudaEventCreateWithFlags(&comm.last_launch, cudaEventDisableTiming));
  TRY_CUDA(cudaMemsetAsync(reinterpret_cast<void*>(comm.own_buffer.address), 0, 4096, comm.proxy_stream));
  TRY_CUDA(cudaStreamSynchronize(comm.proxy_stream));
  comm.proxy = std::thread(run_proxy, std::cref(comm));
  return ncclSuccess;
}

ncclResult_t import_peer_buffer(ncclComm& comm) {
  const Member& next = comm.fabric.member((comm.rank + 1) % comm.size);
  if (comm.size == 1 || next.node != machine().node || !machine().peer_access) return ncclSuccess;
  const std::string path = "/proc/" + std::to_string(next.pid) + "/fd/" + std::to_string(next.buffer_file);
  const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (file < 0) return ncclSuccess;  // NCCL would fall back to host memory.
  const DeviceScope scope(comm.device);
  CUmemGenericAllocationHandle handle = 0;
  const CUresult imported = cu().MemImportFromShareableHandle(&handle, reinterpret_cast<void*>(intptr_t{file}),
                                                              CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  close(file);
  TRY_CUDA(imported);
  // It would do so too between GPUs that cannot be peers, which is when this fails.
  map(handle, kBufferSize, comm.device, comm.peer_buffer);
  return ncclSuccess;
}

void release_resources(ncclComm& comm) {
  if (comm.proxy.joinable()) comm.proxy.join();
  if (!comm.own_buffer.address) return;
  const DeviceScope scope(comm.device);
  close(comm.fabric.member(comm.rank).buffer_file);
  unmap(comm.peer_buffer);
  unmap(comm.own_buffer);
  cudaEventDestroy(comm.last_launch);
  cudaEventDestroy(comm.proxy_event);
  cudaStreamDestroy(comm.proxy_stream);
}

// One kernel for all of a group's operations on a communicator. It runs on the first stream; the others join it.
ncclResult_t launch(const Communicator& comm, const std::vector<Operation>& operations) {
  const DeviceScope scope(comm->device);
  cudaStream_t stream = operations[0].stream;
  bool capturing = false;
  TRY(is_capturing(stream, capturing));
  std::set<cudaStream_t> others;
  for (const Operation& operation : operations) {
    if (operation.stream == stream || !others.insert(operation.stream).second) continue;
    bool also_capturing = false;
    TRY(is_capturing(operation.stream, also_capturing));
    REQUIRE(also_capturing == capturing, InvalidUsage,
            "Streams given to a communicator within a NCCL group must either be all uncaptured or all captured by the "
            "same graph.");
    TRY(make_wait(stream, operation.stream));
  }
  if (!capturing) TRY_CUDA(cudaStreamWaitEvent(stream, comm->last_launch, 0));
  TRY(launch_kernel(comm, operations, stream, capturing));
  if (!capturing) TRY_CUDA(cudaEventRecord(comm->last_launch, stream));
  for (cudaStream_t other : others) TRY(make_wait(other, stream));
  TRY_CUDA(cudaEventRecord(comm->proxy_event, comm->proxy_stream));
  ++comm->launches;
  return ncclSuccess;
}

extern "C" {

ncclResult_t ncclMemAlloc(void** pointer, size_t size) {
  if (!pointer) return ncclInvalidArgument;
  *pointer = nullptr;
  if (size == 0) return ncclSuccess;
  int device = 0;
  TRY_CUDA(cudaFree(nullptr));
  TRY_CUDA(cudaGetDevice(&device));
  Mapping mapping;
  TRY(allocate((size + kGranularity - 1) / kGranularity * kGranularity, device, mapping, nullptr));
  *pointer = reinterpret_cast<void*>(mapping.address);
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* pointer) {
  if (!pointer) return ncclSuccess;
  TRY_CUDA(cudaFree(nullptr));
  Mapping mapping;
  TRY_CUDA(cu().MemGetAddressRange(&mapping.address, &mapping.size, reinterpret_cast<CUdeviceptr>(pointer)));
  return unmap(mapping);
}

}  // extern "C"
}  // namespace sim
