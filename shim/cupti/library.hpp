// NVIDIA's CUPTI, loaded at run time.
#pragma once

#include <string_view>

#include "shim/base/vendor.hpp"
// After vendor.hpp, and not through cupti.h, which clashes with the old types that vendor.hpp declares.
#include <cupti_activity.h>
#include <cupti_driver_cbid.h>
#include <generated_cuda_meta.h>

namespace gputrace::shim {

struct CuptiLibrary {
  decltype(&cuptiGetResultString) result_name;
  decltype(&cuptiSubscribe) subscribe;
  decltype(&cuptiUnsubscribe) unsubscribe;
  decltype(&cuptiGetCallbackName) callback_name;
  decltype(&cuptiEnableCallback) enable_callback;
  decltype(&cuptiGetDeviceId) device_of_context;
  decltype(&cuptiGetTimestamp) timestamp;
  decltype(&cuptiActivityRegisterCallbacks) register_buffers;
  decltype(&cuptiActivityEnable) enable_activity;
  decltype(&cuptiActivityDisable) disable_activity;
  decltype(&cuptiActivityFlushAll) flush;
  decltype(&cuptiActivityGetNextRecord) next_record;
  decltype(&cuptiActivityGetNumDroppedRecords) dropped_records;
};

extern CuptiLibrary cupti;

// Fills `cupti` from the copy that the job has loaded, or else from `path` if that is not empty, or else from a copy
// beside the job's runtime or on the loader's path.
bool load_cupti(std::string_view path);

}  // namespace gputrace::shim
