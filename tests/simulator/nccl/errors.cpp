// Error texts and the version.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <mutex>

#include "common/machine.h"
#include "nccl/communicator.h"

namespace sim {
namespace {

std::mutex last_error_lock;
char last_error_text[1024];

// In NCCL's layout, but for the GPU and the place in its source, which are fixed.
void print_warning(const char* text) {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  char stamp[32];
  std::strftime(stamp, sizeof stamp, "%F %T", localtime_r(&now, &local));
  char host[256] = "";
  gethostname(host, sizeof host - 1);
  std::printf("\n[%s] %s:%d:%d [0] init.cc:1 NCCL WARN %s\n", stamp, host, getpid(), gettid(), text);
  std::fflush(stdout);
}

}  // namespace

ncclResult_t complain(ncclResult_t error, const std::string& text) {
  const std::lock_guard hold(last_error_lock);
  std::snprintf(last_error_text, sizeof last_error_text, "%s", text.c_str());
  if (std::getenv("NCCL_DEBUG")) print_warning(last_error_text);
  return error;
}

ncclResult_t from_cuda(cudaError_t result) {
  if (result == cudaSuccess) return ncclSuccess;
  return complain(ncclUnhandledCudaError, std::string("Cuda failure '") + cudaGetErrorString(result) + "'");
}

// Only the driver's errors come with their number.
ncclResult_t from_cuda(CUresult result) {
  if (result == CUDA_SUCCESS) return ncclSuccess;
  const std::string text = cudaGetErrorString(static_cast<cudaError_t>(result));
  return complain(ncclUnhandledCudaError, "Cuda failure " + std::to_string(result) + " '" + text + "'");
}

ncclResult_t check_pointer(const void* pointer, const std::string& call, const char* name) {
  REQUIRE(pointer, InvalidArgument, call + " : " + name + " argument is NULL");
  return ncclSuccess;
}

ncclResult_t raise_planted_error(const ncclComm& comm, int result) {
  const auto error = static_cast<ncclResult_t>(result);
  if (const std::string& text = machine().nccl_text; !text.empty()) return text == "-" ? error : complain(error, text);
  const std::string peer = "127.0.0.1<" + std::to_string(40000 + (comm.rank + 1) % comm.size) + ">";
  if (error == ncclRemoteError)
    return complain(ncclRemoteError, "socketProgress: Connection closed by remote peer " + peer);
  if (error != ncclSystemError) return error;
  return complain(ncclSystemError, "socketStartConnect: connect to " + peer + " failed : Network is unreachable");
}

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  if (!version) return ncclInvalidArgument;
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return last_error_text; }

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr const char* kTexts[] = {
      "no error",
      "unhandled cuda error (run with NCCL_DEBUG=INFO for details)",
      "unhandled system error (run with NCCL_DEBUG=INFO for details)",
      "internal error - please report this issue to the NCCL developers",
      "invalid argument (run with NCCL_DEBUG=WARN for details)",
      "invalid usage (run with NCCL_DEBUG=WARN for details)",
      "remote process exited or there was a network error",
      "NCCL operation in progress",
      "timeout",
  };
  return static_cast<size_t>(result) < std::size(kTexts) ? kTexts[result] : "unknown result code";
}

}  // extern "C"
}  // namespace sim
