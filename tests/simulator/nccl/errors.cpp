// Error texts and the version.
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "nccl/communicator.h"

namespace sim {
namespace {

std::mutex last_error_lock;
char last_error_text[512];

}  // namespace

ncclResult_t complain(ncclResult_t error, const std::string& text) {
  const std::lock_guard hold(last_error_lock);
  std::snprintf(last_error_text, sizeof last_error_text, "%s", text.c_str());
  if (std::getenv("NCCL_DEBUG")) std::printf("NCCL WARN %s\n", last_error_text);
  return error;
}

ncclResult_t from_cuda(int result) {
  if (result == cudaSuccess) return ncclSuccess;
  const std::string text = cudaGetErrorString(static_cast<cudaError_t>(result));
  return complain(ncclUnhandledCudaError, "Cuda failure " + std::to_string(result) + " '" + text + "'");
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  REQUIRE(version, InvalidArgument, "GetVersion : version argument is NULL");
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return last_error_text; }

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[ncclNumResults] = {
      "no error",
      "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
      "unhandled system error (run with NCCL_DEBUG=INFO for details)",
      "internal error - please report this issue to the NCCL developers",
      "invalid argument (run with NCCL_DEBUG=WARN for details)",
      "invalid usage (run with NCCL_DEBUG=WARN for details)",
      "remote process exited or there was a network error",
      "NCCL operation in progress",
  };
  return result < ncclNumResults ? kTexts[result] : "unknown result code";
}

}  // extern "C"
}  // namespace sim
