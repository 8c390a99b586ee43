#include "driver/streams.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include "driver/profiler.h"

// Set by the generated _ptsz and _ptds entry points for the length of their call.
extern "C" __thread int sim_per_thread_default_stream;

namespace sim {
namespace {

// Stream objects are never freed: work may still be queued on them, or another thread may be waiting.
auto& streams = immortal<std::set<CUstream>>();
uint64_t streams_made = 0;

CUstream per_thread_stream(CUcontext context) {
  static auto& known = immortal<std::map<std::pair<uint64_t, uint64_t>, CUstream>>();
  static uint64_t threads_seen = 0;
  thread_local const uint64_t thread = ++threads_seen;
  CUstream& stream = known[{context->id, thread}];
  if (!stream) stream = create_stream(context, CU_STREAM_DEFAULT, 0);
  return stream;
}

}  // namespace

CUstream create_stream(CUcontext context, unsigned flags, int priority) {
  return *streams.insert(new CUstream_st{context, flags, std::clamp(priority, kGreatestPriority, 0), ++streams_made})
              .first;
}

void destroy_streams_of(CUcontext context) {
  drop_work_of(context);
  std::erase_if(streams, [&](CUstream stream) { return stream->context == context; });
}

CUresult resolve_stream(CUstream& stream) {
  if (!stream) stream = sim_per_thread_default_stream ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  if (stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD) {
    TRY(check_context(current_context()));
    stream = stream == CU_STREAM_LEGACY ? current_context()->legacy_stream : per_thread_stream(current_context());
    return CUDA_SUCCESS;
  }
  REQUIRE(streams.contains(stream), INVALID_HANDLE);
  return check_context(stream->context);
}

CUresult submit(CUstream stream, Work work) {
  if (stream->capture) return capture_work(stream, std::move(work));
  TRY(refuse_if_capturing(stream));
  enqueue(stream, std::move(work));
  return CUDA_SUCCESS;
}

CUresult submit_kernel(CUstream stream, Work work) {
  if (stream->capture) return capture_work(stream, std::move(work));
  TRY(refuse_if_capturing(stream));
  enqueue_late(stream, std::move(work));
  return CUDA_SUCCESS;
}

CUresult submit_host_function(CUstream stream, std::function<void()> function) {
  // On a thread of its own, because it may block and the scheduler holds the driver's lock.
  return submit(stream, [function = std::move(function), returned = std::shared_ptr<std::atomic<bool>>()]() mutable {
    if (!returned) {
      returned = std::make_shared<std::atomic<bool>>(false);
      std::thread([function, returned] {
        function();
        *returned = true;
      }).detach();
    }
    return *returned ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
  });
}

extern "C" {

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  ENTER(kContext);
  REQUIRE(stream && flags <= CU_STREAM_NON_BLOCKING, INVALID_VALUE);
  return answer(stream, create_stream(current_context(), flags, priority));
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

CUresult cuStreamDestroy_v2(CUstream stream) {
  ENTER(kInit);
  REQUIRE(streams.erase(stream), INVALID_HANDLE);
  return check_context(stream->context);
}

CUresult cuStreamQuery(CUstream stream) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  TRY(refuse_if_capturing(stream));
  return poll(stream->context, predecessors(stream));
}

CUresult cuStreamSynchronize(CUstream stream) {
  return profiled(__func__, &stream, nullptr, [&] {
    TRY(resolve_stream(stream));
    TRY(refuse_if_capturing(stream));
    TRY(refuse_unsafe_call_during_capture());
    return wait_for_stream(stream);
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  return answer(context, stream->context);
}

CUresult cuStreamGetCtx_v2(CUstream stream, CUcontext* context, CUgreenCtx* green_context) {
  store(green_context, nullptr);
  return cuStreamGetCtx(stream, context);
}

CUresult cuStreamGetDevice(CUstream stream, CUdevice* device) {
  ENTER(kInit);
  REQUIRE(machine().driver_version >= 12080, NOT_SUPPORTED);
  TRY(resolve_stream(stream));
  return answer(device, stream->context->device);
}

CUresult cuStreamGetFlags(CUstream stream, unsigned* flags) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  return answer(flags, stream->flags);
}

CUresult cuStreamGetPriority(CUstream stream, int* priority) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  return answer(priority, stream->priority);
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  return answer(id, stream->id);
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  ENTER(kInit);
  TRY(resolve_stream(stream));
  REQUIRE(function, INVALID_VALUE);
  return submit_host_function(stream, [=] { function(data); });
}

CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void* data, unsigned flags) {
  ENTER(kInit);
  CUstream resolved = stream;
  TRY(resolve_stream(resolved));
  REQUIRE(callback && flags == 0, INVALID_VALUE);
  TRY(refuse_if_capturing(resolved));
  return submit_host_function(resolved, [=] { callback(stream, CUDA_SUCCESS, data); });
}

}  // extern "C"
}  // namespace sim
