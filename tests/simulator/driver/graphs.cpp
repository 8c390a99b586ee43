// Stream capture and graphs. A graph runs its nodes one after another, in the order in which they were added.
#include <thread>
#include <utility>

#include "driver/launch.h"
#include "driver/profiler.h"
#include "driver/streams.h"

#undef cuStreamGetCaptureInfo

struct CUgraphNode_st {
  sim::Work work;
};

// Something of the program's that lives as long as the graphs that retain it.
struct CUuserObject_st : std::enable_shared_from_this<CUuserObject_st> {
  CUuserObject_st(CUhostFn function, void* argument) : destroy(function), data(argument) {}
  // On another thread, as in CUDA, and so not under the driver's lock.
  ~CUuserObject_st() { std::thread(destroy, data).detach(); }
  CUuserObject_st(const CUuserObject_st&) = delete;
  CUuserObject_st& operator=(const CUuserObject_st&) = delete;

  CUhostFn destroy;
  void* data;
};

struct CUgraph_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> user_objects;
};

struct CUgraphExec_st {
  std::deque<CUgraphNode_st> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> user_objects;
};

namespace sim {
namespace {

auto& captures = immortal<std::set<Capture*>>();
auto& graphs = immortal<std::set<CUgraph>>();
auto& executables = immortal<std::set<CUgraphExec>>();
// One entry for each reference that the program itself holds.
auto& user_object_references = immortal<std::multimap<CUuserObject, std::shared_ptr<CUuserObject_st>>>();
uint64_t captures_begun = 0;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

// The capture that the legacy stream would implicitly join.
Capture* capture_blocking(CUstream stream) {
  if (!stream->is_legacy()) return nullptr;
  for (Capture* capture : captures) {
    for (const auto& [member, progress] : capture->members) {
      if (member->context == stream->context && member->is_blocking()) return capture;
    }
  }
  return nullptr;
}

bool is_joined(Capture& capture) {
  CaptureProgress& at_origin = capture.members[capture.origin];
  for (auto& [member, progress] : capture.members) {
    if (at_origin[member] < progress[member]) return false;
  }
  return true;
}

CUresult add_node(CUgraphNode* node, CUgraph graph, Work work) {
  REQUIRE(node && graphs.contains(graph), INVALID_VALUE);
  graph->nodes.push_back({std::move(work)});
  return answer(node, &graph->nodes.back());
}

CUresult release_user_object(CUuserObject object, unsigned count) {
  REQUIRE(count > 0 && count <= user_object_references.count(object), INVALID_VALUE);
  for (; count > 0; --count) user_object_references.erase(user_object_references.find(object));
  return CUDA_SUCCESS;
}

}  // namespace

CUresult invalidate(Capture& capture, CUresult error) {
  capture.invalidated = true;
  return fail(error);
}

CUresult capture_work(CUstream stream, Work work) {
  Capture& capture = *stream->capture;
  REQUIRE(!capture.invalidated, STREAM_CAPTURE_INVALIDATED);
  capture.graph->nodes.push_back({std::move(work)});
  ++capture.members[stream][stream];
  return CUDA_SUCCESS;
}

CUresult refuse_if_capturing(CUstream stream) {
  if (stream->capture) return invalidate(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Capture* capture = capture_blocking(stream);
  return capture ? invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) : CUDA_SUCCESS;
}

CUresult refuse_if_capturing_in(CUcontext context) {
  for (Capture* capture : captures) {
    if (capture->origin->context == context) return invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return CUDA_SUCCESS;
}

CUresult refuse_unsafe_call_during_capture() {
  if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_SUCCESS;
  for (Capture* capture : captures) {
    const bool forbids = pthread_equal(capture->thread, pthread_self())
                             ? capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED
                             : capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == capture->mode;
    if (forbids) return invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  }
  return CUDA_SUCCESS;
}

extern "C" {

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  ENTER(kInit);
  REQUIRE(mode && *mode <= CU_STREAM_CAPTURE_MODE_RELAXED, INVALID_VALUE);
  std::swap(*mode, thread_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode mode) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(!stream->is_legacy(), STREAM_CAPTURE_UNSUPPORTED);
  REQUIRE(!stream->capture, ILLEGAL_STATE);
  CUgraph graph = *graphs.insert(new CUgraph_st).first;
  stream->capture = std::make_shared<Capture>(Capture{++captures_begun, graph, stream, mode, pthread_self()});
  stream->capture->members[stream] = {};
  captures.insert(stream->capture.get());
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(stream->capture, ILLEGAL_STATE);
  const std::shared_ptr<Capture> capture = stream->capture;
  if (capture->origin != stream) return invalidate(*capture, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
  REQUIRE(capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED || pthread_equal(capture->thread, pthread_self()),
          STREAM_CAPTURE_WRONG_THREAD);
  capture->ended = true;
  captures.erase(capture.get());
  for (const auto& [member, progress] : capture->members) member->capture = nullptr;
  if (!capture->invalidated && is_joined(*capture)) return answer(graph, capture->graph);
  store(graph, nullptr);
  graphs.erase(capture->graph);
  delete capture->graph;
  return fail(capture->invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_ERROR_STREAM_CAPTURE_UNJOINED);
}

CUresult cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** dependencies, const CUgraphEdgeData** edges, size_t* count) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(!capture_blocking(stream), STREAM_CAPTURE_IMPLICIT);
  if (!stream->capture) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  store(id, stream->capture->id);
  store(graph, stream->capture->graph);
  store(dependencies, nullptr);
  store(edges, nullptr);
  store(count, 0);
  const bool invalidated = stream->capture->invalidated;
  return answer(status, invalidated ? CU_STREAM_CAPTURE_STATUS_INVALIDATED : CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph,
                                   const CUgraphNode** dependencies, size_t* count) {
  return cuStreamGetCaptureInfo_v3(stream, status, id, graph, dependencies, nullptr, count);
}

CUresult cuStreamGetCaptureInfo(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id) {
  return cuStreamGetCaptureInfo_v2(stream, status, id, nullptr, nullptr, nullptr);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return cuStreamGetCaptureInfo(stream, status, nullptr);
}

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  ENTER(kInit);
  REQUIRE(graph && flags == 0, INVALID_VALUE);
  return answer(graph, *graphs.insert(new CUgraph_st).first);
}

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t) {
  ENTER(kInit);
  return add_node(node, graph, nullptr);
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode*, size_t,
                                 const CUDA_KERNEL_NODE_PARAMS* kernel) {
  ENTER(kContext);
  REQUIRE(kernel, INVALID_VALUE);
  const CUlaunchConfig shape{kernel->gridDimX,  kernel->gridDimY,  kernel->gridDimZ,      kernel->blockDimX,
                             kernel->blockDimY, kernel->blockDimZ, kernel->sharedMemBytes};
  CUfunction function = kernel->func ? kernel->func : reinterpret_cast<CUfunction>(kernel->kern);
  Work work;
  TRY(prepare_kernel(work, current_context(), function, shape, kernel->kernelParams, kernel->extra));
  return add_node(node, graph, std::move(work));
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode* nodes, size_t* count) {
  ENTER(kInit);
  REQUIRE(graphs.contains(graph) && count, INVALID_VALUE);
  if (!nodes) return answer(count, graph->nodes.size());
  for (size_t i = 0; i < *count; ++i) nodes[i] = i < graph->nodes.size() ? &graph->nodes[i] : nullptr;
  return answer(count, std::min(*count, graph->nodes.size()));
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER(kInit);
  REQUIRE(graphs.erase(graph), INVALID_VALUE);
  delete graph;
  return CUDA_SUCCESS;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  ENTER(kContext);
  REQUIRE(executable && graphs.contains(graph), INVALID_VALUE);
  return answer(executable, *executables.insert(new CUgraphExec_st{graph->nodes, graph->user_objects}).first);
}

CUresult cuGraphUpload(CUgraphExec executable, CUstream stream) {
  ENTER(kInit);
  REQUIRE(executables.contains(executable), INVALID_VALUE);
  return resolve_stream(stream);
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const cuGraphLaunch_params told{executable, stream};
  return profiled(__func__, &told, nullptr, [&] {
    REQUIRE(executables.contains(executable), INVALID_VALUE);
    TRY(resolve_stream(stream));
    for (const CUgraphNode_st& node : executable->nodes) TRY(submit_kernel(stream, node.work));
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  ENTER(kInit);
  REQUIRE(executables.erase(executable), INVALID_VALUE);
  delete executable;
  return CUDA_SUCCESS;
}

CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count, unsigned flags) {
  ENTER(kInit);
  REQUIRE(object && destroy && count > 0 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC, INVALID_VALUE);
  const auto created = std::make_shared<CUuserObject_st>(destroy, data);
  for (; count > 0; --count) user_object_references.emplace(created.get(), created);
  return answer(object, created.get());
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned count) {
  ENTER(kInit);
  return release_user_object(object, count);
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  ENTER(kInit);
  REQUIRE(graphs.contains(graph) && object && count > 0, INVALID_VALUE);
  graph->user_objects.push_back(object->shared_from_this());
  return flags & CU_GRAPH_USER_OBJECT_MOVE ? release_user_object(object, count) : CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim
