// Writes the traces of a data-parallel job through the real writer, far faster than running thousands of ranks.
#include <cstdio>
#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "tracer/format/agreement.hpp"
#include "tracer/format/profile.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {
namespace {

// programs/write_flight_dumps.py describes the same job.
constexpr int kRanksPerHost = 8;
constexpr int kBucketsPerStep = 10;
constexpr int kStackDepth = 8;
constexpr uint64_t kBucketElements = 1 << 20;

constexpr uint64_t kStream = 0x55d0c0de0000;
constexpr uint64_t kBuffer = 0x7f0000000000;
constexpr uint8_t kFloat32 = 7;

// The high byte is the library: the runtime, the driver, NCCL.
enum Api : uint16_t { kLaunchKernel, kStreamSynchronize, kAllReduce = 2 << 8 };

struct Job {
  const char* folder;
  int ranks;
  int collectives;
  int launches_per_collective;
  uint64_t buffer_bytes;
  int culprit;  // Its last collective has one element too many. -1 for a healthy job.
  int64_t started_ns = clock_ns(CLOCK_REALTIME);
};

class Rank {
 public:
  Rank(const Job& job, int rank) : job_(job), rank_(rank), device_(rank % kRanksPerHost), host_(rank / kRanksPerHost) {}

  // Returns an errno.
  int write() {
    if (!writer_.start(job_.buffer_bytes)) return ENOMEM;
    identify();
    const TraceFolder folder(job_.folder, writer_.header().identity);
    if (const int error = folder.create(writer_, Extent::kFull, {}); error != 0) return error;
    define_process();
    define_devices();
    train();
    define_step_times();
    define_memory();
    writer_.header().ending = job_.culprit < 0 ? wire::Ending::kExited : wire::Ending::kAborted;
    writer_.update_clock();
    writer_.abandon();
    return 0;
  }

 private:
  wire::Id text(std::string_view value) { return writer_.define(wire::Text{}, value); }

  void identify() {
    wire::Identity& identity = writer_.header().identity;
    identity = {.nonce = mix(job_.started_ns, rank_),
                .first_communicator = mix(job_.started_ns, 0),
                .run_started_ns = job_.started_ns,
                .pid = 1000 + device_,
                .parent_pid = 999,
                .rank = rank_,
                .local_rank = device_,
                .world_size = job_.ranks};
    set_field(identity.run_id, std::to_string(job_.started_ns));
    set_field(identity.host, "node" + std::to_string(host_));
    set_field(identity.boot_id, "boot" + std::to_string(host_));
    writer_.set_flag(wire::kUsedGpu);
  }

  void define_process() {
    std::string names = std::string("cudaLaunchKernel") + '\0' + "cudaStreamSynchronize";
    names.append(kAllReduce - kStreamSynchronize, '\0').append("ncclAllReduce").push_back('\0');
    writer_.define(wire::ApiNames{}, names);
    writer_.define(wire::Command{{}, text("/usr/bin/python3"), text("train.py"), text("/job"), 311});
    const wire::Id file = text("/job/train.py");
    for (int depth = 0; depth < kStackDepth; ++depth) {
      const wire::Id function = text("level" + std::to_string(depth));
      site_.python = writer_.define(wire::PythonFrame{{}, site_.python, file, function, 10 * (depth + 1)});
    }
    kernel_ = writer_.define(wire::Kernel{{}, 0, 24, device_}, "_Z3addPfS_S_");
  }

  void define_devices() {
    writer_.define(wire::Initialisation{.ticks = ticks(),
                                        .site = site_,
                                        .device_count = kRanksPerHost,
                                        .driver_version = 13000,
                                        .runtime_version = 13000,
                                        .inventory_complete = 1});
    for (int ordinal = 0; ordinal < kRanksPerHost; ++ordinal) {
      wire::Device device{.ordinal = ordinal, .smi_index = ordinal, .sm = 90, .total_bytes = 80ULL << 30};
      set_field(device.uuid, "GPU-" + std::to_string(host_ * kRanksPerHost + ordinal));
      set_field(device.pci_bus_id, "0000:1" + std::to_string(ordinal) + ":00.0");
      set_field(device.name, "Synthetic GPU");
      writer_.define(device);
    }
  }

  void train() {
    const wire::Id id = writer_.define(wire::Communicator{.identity = mix(job_.started_ns, 0),
                                                          .ticks = ticks(),
                                                          .site = site_,
                                                          .rank = rank_,
                                                          .size = job_.ranks,
                                                          .device = device_,
                                                          .state = wire::CommunicatorState::kReady});
    wire::Communicator& communicator = *writer_.find<wire::Communicator>(id);
    for (int index = 0; index < job_.collectives; ++index) {
      for (int count = 0; count < job_.launches_per_collective; ++count) launch();
      const int bucket = index % kBucketsPerStep;
      const bool is_last = index + 1 == job_.collectives;
      wire::Collective call{.communicator = id,
                            .operation = wire::Operation::kAllReduce,
                            .type = kFloat32,
                            .root = -1,
                            .stream_device = device_,
                            .count = kBucketElements + bucket + (is_last && rank_ == job_.culprit ? 1 : 0),
                            .stream = kStream,
                            .input = operand(bucket),
                            .output = operand(bucket)};
      wire::advance(communicator, call);
      record(wire::Kind::kCollective, kAllReduce, call);
      if (bucket + 1 == kBucketsPerStep || is_last) {
        const bool hangs = is_last && job_.culprit >= 0;
        record(wire::Kind::kSyncStream, kStreamSynchronize, wire::Handles{kStream, 0, device_, wire::kNoDevice},
               hangs ? wire::kNotReturned : 0);
      }
    }
  }

  // Steps of 100 ms, in which the culprit also spends 15 ms on its loader. The others wait that much longer.
  void define_step_times() {
    constexpr uint32_t kCapacity = 128;
    constexpr uint64_t kSteps = 40, kMeasured = kSteps - kWarmUpSteps;
    writer_.update_clock();
    const auto ticks_of = [&](double milliseconds) {
      return static_cast<float>(milliseconds * 1e6 / writer_.header().clock.ns_per_tick);
    };
    const double loading = rank_ == job_.culprit ? 15 : 2, working = 20 + rank_ % 5;
    wire::StepTimes times{{}, kCapacity, 1, StepBasis::kOptimizer, kSteps, kSteps, 0, kSteps, kMeasured};
    std::vector<wire::StepSpan> spans(size_t{2} * kCapacity);
    for (uint64_t step = 0; step < kSteps; ++step) {
      wire::StepSpan& span = spans[step] = {step, 0, 1};
      span.ticks[static_cast<size_t>(TimeUse::kBeforeUpload)] = ticks_of(loading);
      span.ticks[static_cast<size_t>(TimeUse::kWork)] = ticks_of(working);
      span.ticks[static_cast<size_t>(TimeUse::kSharedWait)] =
          ticks_of(100 - loading - working + static_cast<double>(step % 3));
      times.slowest = spans[kCapacity + step] = span;
      for (size_t use = 0; use < kTimeUses && step >= kWarmUpSteps; ++use)
        times.measured[use] += static_cast<uint64_t>(span.ticks[use]);
    }
    writer_.define(times, bytes_of(spans.data(), spans.size()));
    for (const TimeUse use : {TimeUse::kBeforeUpload, TimeUse::kWork, TimeUse::kSharedWait}) {
      wire::TimeTotal total{{}, site_, {}, use, {}, 1};
      for (; total.open_step < kMeasured; ++total.open_step) {
        total.open = {times.measured[static_cast<size_t>(use)] / kMeasured, 0, 1};
        wire::close_open_step(total, writer_.header().clock.ns_per_tick);
      }
      writer_.define(total);
    }
  }

  void define_memory() {
    const uint64_t bytes = uint64_t{rank_ == job_.culprit ? 70U : 40U + rank_ % 7} << 30;
    wire::DeviceMemory memory{{}, device_, 1, bytes, bytes, 1, 1, 1, 2, {{bytes / 2, bytes / 2}, {bytes, bytes}}};
    writer_.define(memory);
    writer_.define(wire::MemoryTotal{{}, site_, device_, 0, bytes, 2});
  }

  wire::Operand operand(int buffer, uint16_t parameter = 0) const {
    return {kBuffer + (buffer * 8ULL << 20),         parameter, 0, device_, wire::Memory::kDevice,
            wire::kWholeParameter | wire::kReachable};
  }

  void launch() {
    struct LaunchWithOperands {
      wire::Launch launch;
      wire::Operand operands[3];
    };
    record(wire::Kind::kLaunch, kLaunchKernel,
           LaunchWithOperands{{kStream, kernel_, 64, 1, 1, 256, 1, 1, device_, 0},
                              {operand(0, 0), operand(1, 1), operand(2, 2)}});
  }

  template <class Payload>
  void record(wire::Kind kind, Api api, const Payload& payload, int32_t result = 0) {
    constexpr size_t kSize = sizeof(wire::Event) + sizeof(Payload);
    const bool is_nccl = api == kAllReduce;
    Cursor& cursor = is_nccl ? collectives_ : calls_;
    char* place = writer_.reserve(cursor, is_nccl ? wire::kCollectiveRing : wire::kCallRing, kSize);
    const int32_t thread = writer_.header().identity.pid;
    auto* event = new (place) wire::Event{kSize, kind, 0, api, device_, result, thread, site_, ticks(), 0};
    memcpy(event + 1, &payload, sizeof payload);
    if (kind == wire::Kind::kLaunch) {
      ++cursor.chunk->launches;
    } else if (result == 0) {
      event->end = ticks();
    }
    cursor.commit(kSize);
  }

  const Job& job_;
  int rank_;
  int16_t device_;
  int host_;
  TraceWriter writer_;
  Cursor calls_{};
  Cursor collectives_{};
  wire::Site site_{};
  wire::Id kernel_ = 0;
};

}  // namespace
}  // namespace gputrace

int main(int count, char** arguments) {
  int numbers[5]{};
  bool valid = count == 7;
  for (int index = 0; valid && index < 5; ++index) {
    const auto number = gputrace::parse_integer(arguments[index + 2]);
    valid = number.has_value();
    numbers[index] = number.value_or(0);
  }
  if (!valid) {
    fputs("usage: write_job FOLDER/ RANKS COLLECTIVES LAUNCHES_PER_COLLECTIVE BUFFER_MIB CULPRIT\n", stderr);
    return 2;
  }
  const gputrace::Job job{arguments[1], numbers[0], numbers[1], numbers[2], static_cast<uint64_t>(numbers[3]) << 20,
                          numbers[4]};
  for (int rank = 0; rank < job.ranks; ++rank) {
    if (const int error = gputrace::Rank(job, rank).write(); error != 0) {
      fprintf(stderr, "write_job: rank %d: %s\n", rank, strerror(error));
      return 1;
    }
  }
}
