// NVTX ranges in every form. The argument names what to do. It is built by the test, against NVIDIA's real headers.
#include <nvtx3/nvToolsExt.h>
#include <sys/wait.h>
#include <unistd.h>

#include <string>
#include <thread>

#include "support.cuh"

nvtxEventAttributes_t message(nvtxMessageType_t type, const void* text) {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = type;
  attributes.message.ascii = static_cast<const char*>(text);
  return attributes;
}

void nested(nvtxDomainHandle_t domain, nvtxMessageType_t type, const void* text) {
  const nvtxEventAttributes_t attributes = message(type, text);
  nvtxDomainRangePushEx(domain, &attributes);
  nvtxDomainRangePop(domain);
}

void forms() {
  const nvtxDomainHandle_t domain = nvtxDomainCreateA("mine");
  std::string temporary = "registered";
  const nvtxStringHandle_t registered = nvtxDomainRegisterStringA(domain, temporary.c_str());
  temporary.assign(temporary.size(), 'x');
  nvtxRangePushA("before CUDA");
  float* memory = floats_on(0);
  nvtxRangePop();

  const int pushed = nvtxRangePushA("outer");
  nvtxRangePushW(L"wide \u00e9\u4e16\U0001f600");
  scale<<<1, 256>>>(memory, memory, 256);
  const int popped = nvtxRangePop();
  const nvtxEventAttributes_t extended = message(NVTX_MESSAGE_TYPE_ASCII, "extended");
  nvtxRangePushEx(&extended);
  nvtxRangePop();
  nested(domain, NVTX_MESSAGE_TYPE_REGISTERED, registered);
  nested(domain, NVTX_MESSAGE_TYPE_REGISTERED, nvtxDomainRegisterStringW(domain, L"registered wide"));
  nested(domain, NVTX_MESSAGE_TYPE_UNICODE, L"domain wide");
  nested(domain, NVTX_MESSAGE_UNKNOWN, nullptr);
  nested(nvtxDomainCreateA("NCCL"), NVTX_MESSAGE_TYPE_ASCII, "ncclAllReduce");
  nvtxRangePop();

  const nvtxRangeId_t first = nvtxRangeStartA("first"), second = nvtxRangeStartW(L"second");
  std::thread([&] { nvtxRangeEnd(first); }).join();
  nvtxRangeEnd(second);
  nvtxRangeEnd(nvtxRangeStartEx(&extended));
  nvtxDomainRangeEnd(domain, nvtxDomainRangeStartEx(domain, &extended));
  nvtxMarkA("a mark");
  nvtxRangePushA("left open");
  std::printf("%d %d %p\n", pushed, popped, static_cast<void*>(domain));
}

void endless_names() {
  floats_on(0);
  for (int step = 0; step < 100000; ++step) {
    std::string name = "step " + std::to_string(step);
    // The first half have numbers to leave out. The second half differ in their letters.
    for (char& letter : name) letter += step >= 50000 && isdigit(letter) ? 'a' - '0' : 0;
    nvtxRangePushA(name.c_str());
    nvtxRangePop();
  }
  nvtxRangePushA("step 100000");
  float* memory = floats_on(0);
  scale<<<1, 256>>>(memory, memory, 256);
}

int main(int, char** arguments) {
  const std::string task = arguments[1];
  if (task == "forms") forms();
  if (task == "endless-names") endless_names();
  if (task == "no-cuda" || task == "fork") {
    nvtxRangePushA("parent");
    if (task == "fork") floats_on(0);
    if (fork() == 0) return nvtxRangePushA("child"), 0;
    wait(nullptr);
  }
  const char* tool = getenv("NVTX_INJECTION64_PATH");
  std::puts(tool != nullptr ? tool : "no profiler");
}
