// Writes the traces of a data-parallel job through the real writer, far faster than running thousands of ranks.
#include <cstdio>
#include <cstring>
#include <new>
#include <string>

#include "tracer/format/agreement.hpp"
#include "tracer/writer/trace_folder.hpp"

namespace gputrace {
namespace {

// programs/write_flight_dumps.py describes the same job.
constexpr int kRanksPerHost = 8;
constexpr int kBucketsPerStep = 10;
constexpr int kStackDepth = 8;
constexpr uint64_t kBucketElements = 1 << 20;

constexpr uint64_t kCommunicator = 0x5ca1ab1e;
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
                .first_communicator = kCommunicator,
                .run_started_ns = job_.started_ns,
                .pid = 1000 + device_,
                .parent_pid = 999,
                .rank = rank_,
                .local_rank = device_,
                .world_size = job_.ranks};
    set_field(identity.run_id, "benchmark");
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
    const wire::Id id = writer_.define(wire::Communicator{.identity = kCommunicator,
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
