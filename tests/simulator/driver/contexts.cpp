// Primary and created contexts, each thread's stack of them, and peer access.
#include <unistd.h>

#include <algorithm>
#include <map>

#include "common/ledger.h"
#include "driver/memory.h"
#include "driver/profiler.h"
#include "driver/streams.h"

namespace sim {
namespace {

constexpr uint64_t kContextBytes = 300 * kMiB;
constexpr int kMaxStackDepth = 64;

auto& contexts = immortal<std::set<CUcontext>>();
auto& limits = immortal<std::map<std::pair<CUcontext, CUlimit>, size_t>>();
CUctx_st* primaries[kMaxGpus];
uint64_t contexts_made = 0;

// Plain data, so that it still works while the thread's destructors run.
thread_local CUcontext stack[kMaxStackDepth];
thread_local int depth = 0;

CUcontext new_context(CUdevice device, bool primary) {
  return *contexts.insert(new CUctx_st{.device = device, .primary = primary}).first;
}

CUcontext primary_of(CUdevice device) {
  if (!primaries[device]) primaries[device] = new_context(device, true);
  return primaries[device];
}

CUresult activate(CUcontext context) {
  if (context->active) return CUDA_SUCCESS;
  const ComputeMode mode = machine().compute_mode;
  const auto is_other = [](const ledger::Holder& holder) { return holder.pid != getpid(); };
  const bool is_taken =
      mode == ComputeMode::kExclusive && std::ranges::any_of(ledger::holders(gpu_of(context->device)), is_other);
  REQUIRE(mode != ComputeMode::kProhibited && !is_taken, DEVICE_UNAVAILABLE);
  REQUIRE(ledger::charge(gpu_of(context->device), kContextBytes), OUT_OF_MEMORY);
  context->active = true;
  context->id = ++contexts_made;
  context->legacy_stream = create_stream(context, CU_STREAM_DEFAULT, 0);
  return CUDA_SUCCESS;
}

void deactivate(CUcontext context) {
  if (!context->active) return;
  destroy_streams_of(context);
  free_memory_of(context);
  ledger::refund(gpu_of(context->device), kContextBytes);
  for (CUcontext other : contexts) other->peers.erase(context);
  *context = {.device = context->device, .primary = context->primary, .references = context->references};
}

CUresult push(CUcontext context) {
  REQUIRE(depth < kMaxStackDepth, OUT_OF_MEMORY);
  stack[depth++] = context;
  return CUDA_SUCCESS;
}

}  // namespace

CUcontext current_context() { return depth ? stack[depth - 1] : nullptr; }

bool is_context(CUcontext context) { return contexts.contains(context); }

CUresult check_context(CUcontext context) {
  REQUIRE(context, INVALID_CONTEXT);
  // A primary context that was reset while retained starts afresh at its next use.
  if (context->primary && context->references > 0) TRY(activate(context));
  REQUIRE(context->active, CONTEXT_IS_DESTROYED);
  return context->fault_noticed ? fail(context->fault) : CUDA_SUCCESS;
}

extern "C" {

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(context, INVALID_VALUE);
  TRY(activate(primary_of(device)));
  *context = primary_of(device);
  ++(*context)->references;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(primary_of(device)->references > 0, INVALID_CONTEXT);
  if (--primary_of(device)->references == 0) deactivate(primary_of(device));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset_v2(CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  deactivate(primary_of(device));
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  store(flags, primary_of(device)->flags);
  return answer(active, primary_of(device)->active);
}

CUresult cuDevicePrimaryCtxSetFlags_v2(CUdevice device, unsigned flags) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  primary_of(device)->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  ENTER(kInit);
  REQUIRE(is_device(device), INVALID_DEVICE);
  REQUIRE(context, INVALID_VALUE);
  CUcontext created = new_context(device, false);
  created->flags = flags;
  TRY(activate(created));
  *context = created;
  return push(created);
}

CUresult cuCtxCreate_v3(CUcontext* context, CUexecAffinityParam*, int, unsigned flags, CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxCreate_v4(CUcontext* context, CUctxCreateParams*, unsigned flags, CUdevice device) {
  return cuCtxCreate_v2(context, flags, device);
}

CUresult cuCtxDestroy_v2(CUcontext context) {
  ENTER(kInit);
  REQUIRE(is_context(context) && !context->primary && context->active, INVALID_CONTEXT);
  deactivate(context);
  if (current_context() == context) --depth;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  ENTER(kInit);
  REQUIRE(is_context(context), INVALID_CONTEXT);
  return push(context);
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  ENTER(kInit);
  REQUIRE(depth > 0, INVALID_CONTEXT);
  store(context, stack[--depth]);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER(kInit);
  REQUIRE(!context || is_context(context), INVALID_CONTEXT);
  if (depth > 0) --depth;
  return context ? push(context) : CUDA_SUCCESS;
}

// This and the next take no lock: they are the most frequent calls, and cheap in the real driver too.
CUresult cuCtxGetCurrent(CUcontext* context) {
  TRY(initialisation_status());
  return answer(context, current_context());
}

CUresult cuCtxGetDevice(CUdevice* device) {
  TRY(initialisation_status());
  return depth ? answer(device, current_context()->device) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  if (!context || context == current_context()) return cuCtxGetDevice(device);
  ENTER(kInit);
  REQUIRE(is_context(context), INVALID_CONTEXT);
  return answer(device, context->device);
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  ENTER(kInit);
  if (!context) context = current_context();
  REQUIRE(is_context(context), INVALID_CONTEXT);
  return answer(id, context->id);
}

CUresult cuCtxGetFlags(unsigned* flags) {
  ENTER(kContext);
  return answer(flags, current_context()->flags);
}

CUresult cuCtxGetApiVersion(CUcontext context, unsigned* version) {
  ENTER(kInit);
  REQUIRE(is_context(context ? context : current_context()), INVALID_CONTEXT);
  return answer(version, 3020);
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return profiled(__func__, &context, nullptr, [&] {
    if (!context) context = current_context();
    REQUIRE(is_context(context), INVALID_CONTEXT);
    TRY(check_context(context));
    TRY(refuse_if_capturing_in(context));
    return wait_for_context(context);
  });
}

CUresult cuCtxSynchronize() { return cuCtxSynchronize_v2(nullptr); }

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  ENTER(kContext);
  store(least, 0);
  store(greatest, kGreatestPriority);
  return CUDA_SUCCESS;
}

CUresult cuCtxSetLimit(CUlimit limit, size_t value) {
  ENTER(kContext);
  limits[{current_context(), limit}] = value;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetLimit(size_t* value, CUlimit limit) {
  ENTER(kContext);
  const size_t initial = limit == CU_LIMIT_STACK_SIZE ? 1024 : 8 * kMiB;
  return answer(value, limits.try_emplace({current_context(), limit}, initial).first->second);
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  ENTER(kContext);
  REQUIRE(is_context(peer), INVALID_CONTEXT);
  REQUIRE(flags == 0, INVALID_VALUE);
  REQUIRE(peer->device != current_context()->device, INVALID_DEVICE);
  REQUIRE(can_be_peers(gpu_of(current_context()->device), gpu_of(peer->device)), PEER_ACCESS_UNSUPPORTED);
  REQUIRE(current_context()->peers.insert(peer).second, PEER_ACCESS_ALREADY_ENABLED);
  return CUDA_SUCCESS;
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  ENTER(kContext);
  catch_up();  // Kernels that were launched while access was on keep it.
  REQUIRE(current_context()->peers.erase(peer), PEER_ACCESS_NOT_ENABLED);
  return CUDA_SUCCESS;
}

}  // extern "C"
}  // namespace sim
