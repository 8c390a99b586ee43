#include "shim/api/lookups.hpp"

#include "shim/api/table.hpp"
#include "shim/api/untraced.hpp"
#include "shim/base/vendor.hpp"
#include "shim/cuda/machine.hpp"
#include "shim/loader/loader.hpp"
#include "shim/recording/session.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

struct DriverVersion {
  const char* name;
  int version;
};

// Every version of every driver call, from the vendor's headers.
constexpr DriverVersion kDriverVersions[] = {
#include "driver_versions.inc"
};

// The version of the call that the driver hands out for this request; zero if we know of none.
int version_served(const char* name, int requested) {
  // Asked for a version newer than itself, a driver returns the newest that it has.
  if (const int own = driver_version_without_loader(); own != 0) requested = std::min(requested, own);
  int served = 0;
  for (const DriverVersion& known : kDriverVersions) {
    if (known.version <= requested && strcmp(known.name, name) == 0) served = std::max(served, known.version);
  }
  for (const Api& api : driver_apis()) {
    if (api.version <= requested && strcmp(api.base_name, name) == 0) served = std::max(served, api.version);
  }
  return served;
}

// The per-thread flag means nothing to a call without such a variant.
template <class Accept>
const Api* driver_api(const char* name, bool per_thread, Accept accept) {
  const Api* found = nullptr;
  for (const Api& api : driver_apis()) {
    if ((per_thread || !api.per_thread) && strcmp(api.base_name, name) == 0 && accept(api)) found = &api;
  }
  return found;
}

// A request newer than our headers may still get a call that we know: then an older request gives the same address.
bool is_unchanged_since(int version, const ResolveEntry& request) {
  void* known = nullptr;
  CUdriverProcAddressQueryResult status{};
  void* resolver = request.resolver != nullptr ? request.resolver : symbol_beside(*request.out, "cuGetProcAddress_v2");
  if (resolver == nullptr) return false;
  reinterpret_cast<PFN_cuGetProcAddress_v12000>(resolver)(request.name, &known, version, request.flags, &status);
  return known == *request.out;
}

}  // namespace

const Api* api_named(const char* symbol) {
  const std::string_view name = symbol;
  std::span<const Api> apis;
  if (name.starts_with("cuda") || name.starts_with("__cuda"))
    apis = runtime_apis();
  else if (name.starts_with("cu"))
    apis = driver_apis();
  else if (name.starts_with("nccl"))
    apis = nccl_apis();
  for (const Api& api : apis) {
    if (api.majors == kAllMajors && name == api.symbol) return &api;
  }
  return nullptr;
}

void* bind(const Api& api, void* real) {
  if (real == nullptr || shim_object().holds(word(real)) || recording_disabled()) return real;
  for (int binding = 0; binding < kBindings; ++binding) {
    void* taken = nullptr;
    if (std::atomic_ref(api.real[binding]).compare_exchange_strong(taken, real) || taken == real)
      return api.bound[binding];
  }
  note_untraced(api.symbol);
  return real;
}

void ResolveEntry::always(int result) const {
  if (name == nullptr || out == nullptr || *name == '\0' || session.phase == Phase::kOff) return;
  const Restore keep_errno(errno);
  if (resolver != nullptr) remember_driver_version(resolver);
  if (resolver != nullptr && this_thread.level == Level::kJob && driver_will_be_refused(version) && start_probing())
    note_refused_driver(version);
  if (result != 0 || *out == nullptr || shim_object().holds(word(*out))) return;

  const bool per_thread = (flags & CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM) != 0;
  const Api* api = nullptr;
  if (version == kUnstatedVersion) {
    api = driver_api(name, true, [&](const Api& row) { return symbol_beside(*out, row.symbol) == *out; });
  } else if (const int served = version_served(name, version); served == 0) {
    *out = behind_tripwire(name, *out);
  } else {
    api = driver_api(name, per_thread, [&](const Api& row) { return row.version == served; });
    if (api != nullptr && version > CUDA_VERSION && !is_unchanged_since(std::max(served, CUDA_VERSION), *this)) {
      *out = behind_tripwire(name, *out);
      api = nullptr;
    }
  }
  if (api != nullptr) *out = bind(*api, *out);
}

}  // namespace gputrace::shim
