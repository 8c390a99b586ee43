#include "shim/cupti/kernel_runs.hpp"

#include <sys/mman.h>

#include <algorithm>

#include "shim/recording/definitions.hpp"
#include "shim/recording/session.hpp"

namespace gputrace::shim {
namespace {

// CUPTI holds back a whole buffer while one of its kernels is unfinished. Small ones lose less to a hang.
constexpr size_t kBufferBytes = 32 << 10;
constexpr size_t kLaunchesInFlight = 1 << 16;

// Every later version of the record starts with the same fields.
using KernelRecord = CUpti_ActivityKernel4;
static_assert(offsetof(KernelRecord, name) == offsetof(CUpti_ActivityKernel10, name));

struct ClockReading {
  uint64_t cupti;
  uint64_t ticks;
};

struct KernelRuns {
  ClockReading origin;
  // Not the thread's own cursor: a CUPTI buffer may arrive during one of the thread's calls, whose event is still
  // growing.
  Cursor cursor;
  Lock lock;
  std::atomic<uint64_t> dropped;
  struct {
    std::atomic<uint32_t> correlation;
    std::atomic<uint64_t> begin;
  } launches[kLaunchesInFlight];
};
PER_TRACE(KernelRuns, runs);

ClockReading read_clocks() {
  ClockReading reading{};
  cupti.timestamp(&reading.cupti);
  reading.ticks = ticks();
  return reading;
}

// Interpolates between two readings of both clocks, since an earlier profiler may have given CUPTI a clock with any
// unit.
uint64_t to_ticks(uint64_t time, const ClockReading& now) {
  const auto since_origin = [](uint64_t later) {
    return static_cast<double>(static_cast<int64_t>(later - runs.origin.cupti));
  };
  const double share = std::clamp(since_origin(time) / std::max(since_origin(now.cupti), 1.0), 0.0, 1.0);
  return runs.origin.ticks + static_cast<uint64_t>(share * static_cast<double>(now.ticks - runs.origin.ticks));
}

uint64_t launch_of(uint32_t correlation) {
  const auto& launch = runs.launches[correlation % kLaunchesInFlight];
  const uint64_t begin = launch.begin;
  return launch.correlation == correlation ? begin : 0;
}

void record_run(const KernelRecord& kernel, const ClockReading& now) {
  constexpr size_t kSize = sizeof(wire::Event) + sizeof(wire::Span);
  const wire::Id name = kernel.name != nullptr ? text_id({kernel.name, strnlen(kernel.name, 16384)}) : 0;
  char* place = session.writer.reserve(runs.cursor, wire::kCallRing, kSize);
  if (place == nullptr) return;
  auto* event = new (place) wire::Event{.size = kSize,
                                        .kind = wire::Kind::kKernelRun,
                                        .device = static_cast<int16_t>(kernel.deviceId),
                                        .begin = to_ticks(kernel.start, now),
                                        .end = to_ticks(kernel.end, now)};
  new (event + 1) wire::Span{kernel.streamId, launch_of(kernel.correlationId), name};
  runs.cursor.commit(kSize);
}

void give_buffer(uint8_t** buffer, size_t* size, size_t* most_records) {
  const Restore keep_errno(errno);
  void* memory = mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  *buffer = memory != MAP_FAILED ? static_cast<uint8_t*>(memory) : nullptr;
  *size = *buffer != nullptr ? kBufferBytes : 0;
  *most_records = 0;
}

void take_buffer(CUcontext context, uint32_t stream, uint8_t* buffer, size_t size, size_t used) {
  const Restore keep_errno(errno);
  const ClockReading now = read_clocks();
  CUpti_Activity* record = nullptr;
  const Holding holding(runs.lock);
  while (holding && recording() && cupti.next_record(buffer, used, &record) == CUPTI_SUCCESS) {
    const auto& kernel = *reinterpret_cast<const KernelRecord*>(record);
    // A kernel that had not ended by a forced flush has no times.
    if (record->kind == CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL && kernel.start != 0 && kernel.end >= kernel.start)
      record_run(kernel, now);
  }
  if (size_t dropped = 0; holding && cupti.dropped_records(context, stream, &dropped) == CUPTI_SUCCESS)
    runs.dropped += dropped;
  // A profiler that held CUPTI earlier may have left a buffer of its own behind.
  if (size == kBufferBytes) munmap(buffer, size);
}

}  // namespace

CUptiResult start_kernel_runs() {
  if (runs.origin.ticks == 0) runs.origin = read_clocks();
  const CUptiResult result = cupti.register_buffers(give_buffer, take_buffer);
  return result != CUPTI_SUCCESS ? result : cupti.enable_activity(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

uint64_t dropped_kernel_runs() { return runs.dropped; }

void note_launch(uint32_t correlation, uint64_t begin) {
  auto& launch = runs.launches[correlation % kLaunchesInFlight];
  launch.correlation = correlation;
  launch.begin = begin;
}

}  // namespace gputrace::shim
