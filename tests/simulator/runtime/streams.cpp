// Streams, events, capture and graphs. Their handles are the driver's.
#include <bit>

#include "runtime/runtime.h"

namespace sim {
extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  IN_CONTEXT(StreamCreateWithPriority(stream, flags, priority));
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithPriority(stream, 0, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) { AFTER_INIT(StreamDestroy(stream)); }

cudaError_t cudaStreamQuery(cudaStream_t stream) { IN_CONTEXT(StreamQuery(stream)); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { IN_CONTEXT(StreamSynchronize(stream)); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  IN_CONTEXT(StreamWaitEvent(stream, event, flags));
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) { IN_CONTEXT(StreamGetFlags(stream, flags)); }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  IN_CONTEXT(StreamGetPriority(stream, priority));
}

cudaError_t cudaStreamGetId(cudaStream_t stream, unsigned long long* id) { IN_CONTEXT(StreamGetId(stream, id)); }

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) { IN_CONTEXT(StreamGetDevice(stream, device)); }

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data, unsigned flags) {
  IN_CONTEXT(StreamAddCallback(stream, reinterpret_cast<CUstreamCallback>(callback), data, flags));
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* data) {
  IN_CONTEXT(LaunchHostFunc(stream, function, data));
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) { IN_CONTEXT(EventCreate(event, flags)); }

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) { AFTER_INIT(EventDestroy(event)); }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) { IN_CONTEXT(EventRecord(event, stream)); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  IN_CONTEXT(EventRecordWithFlags(event, stream, flags));
}

cudaError_t cudaEventQuery(cudaEvent_t event) { AFTER_INIT(EventQuery(event)); }

cudaError_t cudaEventSynchronize(cudaEvent_t event) { AFTER_INIT(EventSynchronize(event)); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  AFTER_INIT(EventElapsedTime(milliseconds, start, end));
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle, cudaEvent_t event) {
  IN_CONTEXT(IpcGetEventHandle(as<CUipcEventHandle>(handle), event));
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t handle) {
  IN_CONTEXT(IpcOpenEventHandle(event, std::bit_cast<CUipcEventHandle>(handle)));
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  AFTER_INIT(ThreadExchangeStreamCaptureMode(as<CUstreamCaptureMode>(mode)));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  IN_CONTEXT(StreamBeginCapture(stream, static_cast<CUstreamCaptureMode>(mode)));
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  IN_CONTEXT(StreamEndCapture(stream, graph));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  IN_CONTEXT(StreamIsCapturing(stream, as<CUstreamCaptureStatus>(status)));
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* count) {
  IN_CONTEXT(StreamGetCaptureInfo(stream, as<CUstreamCaptureStatus>(status), as<cuuint64_t>(id), graph, dependencies,
                                  as<const CUgraphEdgeData*>(edges), count));
}
#else
cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                        cudaGraph_t* graph, const cudaGraphNode_t** dependencies, size_t* count) {
  IN_CONTEXT(
      StreamGetCaptureInfo(stream, as<CUstreamCaptureStatus>(status), as<cuuint64_t>(id), graph, dependencies, count));
}
#endif

cudaError_t cudaGraphCreate(cudaGraph_t* graph, unsigned flags) { IN_CONTEXT(GraphCreate(graph, flags)); }

cudaError_t cudaGraphAddEmptyNode(cudaGraphNode_t* node, cudaGraph_t graph, const cudaGraphNode_t* dependencies,
                                  size_t count) {
  IN_CONTEXT(GraphAddEmptyNode(node, graph, dependencies, count));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  AFTER_INIT(GraphGetNodes(graph, nodes, count));
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { AFTER_INIT(GraphDestroy(graph)); }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  IN_CONTEXT(GraphInstantiateWithFlags(executable, graph, flags));
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t executable, cudaStream_t stream) {
  IN_CONTEXT(GraphUpload(executable, stream));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  IN_CONTEXT(GraphLaunch(executable, stream));
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) { AFTER_INIT(GraphExecDestroy(executable)); }

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* data, cudaHostFn_t destroy, unsigned count,
                                 unsigned flags) {
  AFTER_INIT(UserObjectCreate(object, data, destroy, count, flags));
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned count) {
  AFTER_INIT(UserObjectRelease(object, count));
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned count, unsigned flags) {
  AFTER_INIT(GraphRetainUserObject(graph, object, count, flags));
}

}  // extern "C"
}  // namespace sim
