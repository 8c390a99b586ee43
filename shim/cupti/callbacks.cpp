// NVIDIA does not support CUDA calls inside a callback. So the table's recorders, which ask the driver, are not used.
#include "shim/cupti/callbacks.hpp"

#include "shim/cuda/launch.hpp"
#include "shim/cuda/streams.hpp"
#include "shim/cupti/kernel_runs.hpp"

namespace gputrace::shim {
namespace {

constexpr CUpti_CallbackId kMostIds = 2048;

// By the driver's callback id. Null for calls that are not to be recorded.
std::atomic<const Api*> recorded_calls[kMostIds];
std::atomic<const Api*> first_driver_call;

bool is_launch(std::string_view name) {
  return contains(name, "LaunchKernel") || contains(name, "LaunchCooperativeKernel") || contains(name, "GraphLaunch");
}

int16_t device_of(CUcontext context) {
  uint32_t device = 0;
  const bool known = context != nullptr && cupti.device_of_context(context, &device) == CUPTI_SUCCESS;
  return known ? static_cast<int16_t>(device) : int16_t{wire::kNoDevice};
}

const wire::Event* latest_call() {
  const Cursor& cursor = this_thread.calls;
  if (cursor.chunk == nullptr) return nullptr;
  const wire::Event* latest = nullptr;
  for (const char* next = reinterpret_cast<const char*>(cursor.chunk + 1); next < cursor.next; next += latest->size)
    latest = reinterpret_cast<const wire::Event*>(next);
  return latest;
}

template <class Parameters>
const Parameters& parameters_of(const CUpti_CallbackData& details) {
  return *static_cast<const Parameters*>(details.functionParams);
}

template <class Parameters>
Launch launch_from(const Parameters& call) {
  return {call.f,
          {call.gridDimX, call.gridDimY, call.gridDimZ},
          {call.blockDimX, call.blockDimY, call.blockDimZ},
          call.sharedMemBytes,
          call.hStream};
}

void open_launch(Call& call, const Launch& launch, const char* name) {
  const Kernel* kernel = name != nullptr ? kernel_named(launch.handle, name) : nullptr;
  call.flags |= wire::kNoLayout;
  call.open(Kind::kLaunch, launch.payload(call, kernel), word(launch.handle));
}

void open_on_stream(Call& call, Kind kind, Word stream, Word object = {}) {
  call.open(kind, wire::Handles{call.stream(stream), object.value, device_of_stream(call, call.stream(stream)),
                                wire::kNoDevice});
}

// Launches and waits. Other calls are recorded only if they fail.
void open_event(Call& call, const Api& api, const CUpti_CallbackData& details) {
  const std::string_view name = api.base_name;
  if (name == "cuLaunchKernel") {
    open_launch(call, launch_from(parameters_of<cuLaunchKernel_params>(details)), details.symbolName);
  } else if (name == "cuLaunchCooperativeKernel") {
    open_launch(call, launch_from(parameters_of<cuLaunchCooperativeKernel_params>(details)), details.symbolName);
  } else if (name == "cuLaunchKernelEx") {
    const auto& launch = parameters_of<cuLaunchKernelEx_params>(details);
    open_launch(call, launch_with(launch.config, launch.f, nullptr, nullptr), details.symbolName);
  } else if (name == "cuGraphLaunch") {
    const auto& launch = parameters_of<cuGraphLaunch_params>(details);
    open_on_stream(call, Kind::kGraphLaunch, launch.hStream, launch.hGraph);
  } else if (name == "cuStreamSynchronize") {
    open_on_stream(call, Kind::kSyncStream, parameters_of<cuStreamSynchronize_params>(details).hStream);
  } else if (name == "cuEventSynchronize") {
    const uint64_t event = word(parameters_of<cuEventSynchronize_params>(details).hEvent);
    call.open(Kind::kSyncEvent, wire::Handles{0, event, wire::kNoDevice, device_of_handle(event)});
  } else if (name == "cuCtxSynchronize") {
    CUcontext named = api.version >= 13000 ? parameters_of<cuCtxSynchronize_v2_params>(details).ctx : nullptr;
    call.open(Kind::kSyncDevice,
              wire::Handles{0, 0, named != nullptr ? device_of(named) : call.device(), wire::kNoDevice});
  }
}

void record(const Api& api, const CUpti_CallbackData& details, const void* return_address, const void* frame) {
  const Level outer = this_thread.level;
  const Restore level(this_thread.level, Level::kShim);
  const auto number = static_cast<int>(Library::kDriver) * kApisPerLibrary + (&api - first_driver_call.load());
  const Entry entry{nullptr, return_address, frame, static_cast<uint16_t>(number), api.per_thread};
  Call call(entry, outer);
  call.assume_device(device_of(details.context));
  if (details.callbackSite == CUPTI_API_ENTER) {
    open_event(call, api, details);
    *details.correlationData = word(call.event);
    return;
  }
  // The call's entry may have come before the subscription, or have found no room in the ring buffer.
  if (const wire::Event* opened = latest_call(); opened != nullptr && word(opened) == *details.correlationData)
    call.resume(*const_cast<wire::Event*>(opened));
  call.result = *static_cast<const CUresult*>(details.functionReturnValue);
  if (call.event != nullptr && call.event->kind == Kind::kLaunch && call.result == 0) call.note_use(call.device());
  call.finish();
}

}  // namespace

void on_cupti_callback(void*, CUpti_CallbackDomain domain, CUpti_CallbackId id, const void* data) {
  if (this_thread.level == Level::kShim || !recording() || !session.cuda_ready) return;
  const Restore keep_errno(errno);
  const auto& details = *static_cast<const CUpti_CallbackData*>(data);
  const Api* api = domain == CUPTI_CB_DOMAIN_DRIVER_API && id < kMostIds ? recorded_calls[id].load() : nullptr;
  if (api != nullptr && this_thread.level < Level::kCuda)
    record(*api, details, __builtin_return_address(0), __builtin_frame_address(0));
  if (details.callbackSite != CUPTI_API_EXIT || !is_launch(details.functionName)) return;
  const wire::Event* launch = latest_call();
  if (launch == nullptr || (launch->kind != Kind::kLaunch && launch->kind != Kind::kGraphLaunch)) return;
  // The latest event is this launch only if its wrapper has not returned, or if the callbacks record launches
  // themselves.
  if (launch->result == wire::kNotReturned || recorded_calls[CUPTI_DRIVER_TRACE_CBID_cuLaunchKernel] != nullptr)
    note_launch(details.correlationId, launch->begin);
}

// Callbacks are chosen by name, because the loaded CUPTI may number them differently from our headers.
void enable_callbacks(CUpti_SubscriberHandle subscriber, std::span<const Api> driver_calls) {
  first_driver_call = driver_calls.data();
  for (const CUpti_CallbackDomain domain : {CUPTI_CB_DOMAIN_DRIVER_API, CUPTI_CB_DOMAIN_RUNTIME_API}) {
    for (CUpti_CallbackId id = 1; id < kMostIds; ++id) {
      const char* name = nullptr;
      if (cupti.callback_name(domain, id, &name) != CUPTI_SUCCESS || name == nullptr) continue;
      const Api* api = nullptr;
      if (domain == CUPTI_CB_DOMAIN_DRIVER_API) {
        const auto row = std::ranges::find(driver_calls, std::string_view(name), &Api::symbol);
        if (row != driver_calls.end()) api = &*row;
        recorded_calls[id] = api;
      }
      if (api != nullptr || is_launch(name)) cupti.enable_callback(1, subscriber, domain, id);
    }
  }
}

}  // namespace gputrace::shim
