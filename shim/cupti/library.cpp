#include "shim/cupti/library.hpp"

#include <dlfcn.h>

#include "shim/loader/loader.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {

CuptiLibrary cupti;

namespace {

void* open_library(const PathText& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  if (library == nullptr) dlerror();
  return library;
}

PathText loaded_library(std::string_view prefix) {
  PathText path;
  for (size_t index = 0; const auto object = object_number(index); ++index) {
    if (path.empty() && base_name(object->path).starts_with(prefix)) path << object->path;
  }
  return path;
}

void* open_in(std::string_view folder, std::string_view below) {
  for (const char* name : {"libcupti.so.13", "libcupti.so.12", "libcupti.so"}) {
    PathText path;
    if (void* library = open_library(path << folder << below << name)) return library;
  }
  return nullptr;
}

void* find_library(std::string_view given) {
  // Prefer a copy that the job has loaded, since two copies would compete for the driver's single profiler slot.
  if (const PathText own = loaded_library("libcupti.so"); !own.empty()) return open_library(own);
  if (PathText path; !given.empty()) return open_library(path << given);
  const PathText runtime = loaded_library("libcudart");
  if (const std::string_view folder = slice(runtime.view(), 0, runtime.view().rfind('/') + 1); !folder.empty()) {
    // Where conda and pip's CUDA 13, pip's CUDA 12, and the toolkit put it.
    for (const char* below : {"", "../../cuda_cupti/lib/", "../extras/CUPTI/lib64/"}) {
      if (void* library = open_in(folder, below)) return library;
    }
  }
  return open_in("", "");
}

}  // namespace

bool load_cupti(std::string_view path) {
  void* library = find_library(path);
  bool complete = library != nullptr;
  const auto find = [&]<class Pointer>(Pointer& target, const char* name) {
    target = complete ? reinterpret_cast<Pointer>(find_symbol(library, name)) : nullptr;
    complete = target != nullptr;
  };
  find(cupti.result_name, "cuptiGetResultString");
  find(cupti.subscribe, "cuptiSubscribe");
  find(cupti.unsubscribe, "cuptiUnsubscribe");
  find(cupti.callback_name, "cuptiGetCallbackName");
  find(cupti.enable_callback, "cuptiEnableCallback");
  find(cupti.device_of_context, "cuptiGetDeviceId");
  find(cupti.timestamp, "cuptiGetTimestamp");
  find(cupti.register_buffers, "cuptiActivityRegisterCallbacks");
  find(cupti.enable_activity, "cuptiActivityEnable");
  find(cupti.disable_activity, "cuptiActivityDisable");
  find(cupti.flush, "cuptiActivityFlushAll");
  find(cupti.next_record, "cuptiActivityGetNextRecord");
  find(cupti.dropped_records, "cuptiActivityGetNumDroppedRecords");
  return complete;
}

}  // namespace gputrace::shim
