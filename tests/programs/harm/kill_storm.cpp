// Run under the shim: kill_storm ROUNDS LAUNCHES. In each round a child launches from three threads until it is killed,
// after a random number up to LAUNCHES. Its trace is read while it runs, and must afterwards hold each thread's latest
// launches without a hole, and count the others.
#include <cuda_runtime_api.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <atomic>
#include <csignal>
#include <random>
#include <thread>

#include "tracer/reader/catalogue.hpp"

extern "C" void launch_numbered(unsigned thread, unsigned number, float* values, cudaStream_t stream);

namespace gputrace {
namespace {

constexpr unsigned kThreads = 3;
constexpr uint64_t kInChunk = 4096 / (sizeof(wire::Event) + sizeof(wire::Launch));
using Counts = std::array<std::atomic<unsigned>, kThreads + 1>;

void require(bool condition, const char* what) {
  if (!condition) throw std::runtime_error(what);
}

[[noreturn]] void flood(Counts& returned) {
  void* values = nullptr;
  if (cudaMalloc(&values, 4096) != cudaSuccess) _exit(1);
  const auto launch = [&](unsigned thread) {
    for (unsigned number = 1;; ++number) {
      launch_numbered(thread, number, static_cast<float*>(values), nullptr);
      returned[thread] = number;
    }
  };
  for (unsigned thread = 2; thread <= kThreads; ++thread) std::thread(launch, thread).detach();
  launch(1);
  _exit(1);
}

// Each thread's launch numbers.
std::array<std::vector<unsigned>, kThreads + 1> whole_launches(const Trace& trace) {
  std::array<std::vector<unsigned>, kThreads + 1> numbers;
  require(!trace.damaged, "the trace is damaged");
  for (const Event* event : trace.calls) {
    if (event->kind != wire::Kind::kLaunch) continue;
    const auto& launch = event->payload<wire::Launch>();
    require(launch.block_x >= 1 && launch.block_x <= kThreads && launch.shared_bytes == launch.grid_x % 4096 &&
                (!event->returned() || event->result == 0),
            "an event is torn");
    if (const auto operands = event->operands(); !operands.empty()) {
      require(operands.size() == 2 && operands[1].address == operands[0].address + launch.grid_x % 1024 * 4,
              "an event's operands are torn");
    }
    numbers[launch.block_x].push_back(launch.grid_x);
  }
  // The first launch on a GPU is kept outside the ring.
  for (std::vector<unsigned>& own : numbers) {
    if (trace.header.rings[wire::kCallRing].overwritten_records != 0 && own.size() > 1 && own[0] == 1 && own[1] != 2)
      own.erase(own.begin());
  }
  return numbers;
}

Trace read_trace() { return find_traces({"trace.bin"}).runs.at(0).sources.at(0).read(); }

// Returns whether the ring had wrapped.
bool kill_one(Counts& returned, unsigned enough, std::mt19937& random) {
  for (auto& count : returned) count = 0;
  const pid_t child = fork();
  require(child >= 0, "cannot fork");  // To kill(), -1 means every process.
  if (child == 0) flood(returned);
  // Bare system calls, or the shim would give this process a trace too.
  const auto end_child = [&] {
    syscall(SYS_kill, child, SIGKILL);
    syscall(SYS_wait4, child, nullptr, 0, nullptr);
  };
  try {
    while (returned[1] + returned[2] + returned[3] < enough) {
      require(waitpid(child, nullptr, WNOHANG) == 0, "the child ended by itself");
      usleep(100);
    }
    if (random() % 4 == 0) whole_launches(read_trace());
  } catch (const std::exception&) {
    end_child();
    throw;
  }
  end_child();

  const Trace trace = read_trace();
  const auto numbers = whole_launches(trace);
  const bool wrapped = trace.header.rings[wire::kCallRing].overwritten_records != 0;
  uint64_t total = 0;
  for (unsigned thread = 1; thread <= kThreads; ++thread) {
    const std::vector<unsigned>& own = numbers[thread];
    total += returned[thread];
    const unsigned last = own.empty() ? 0 : own.back();
    require(last == returned[thread] || last == returned[thread] + 1, "a thread's last launch is lost");
    require(own.empty() || own.size() == last - own.front() + 1, "a thread's history has a hole");
    require(std::adjacent_find(own.begin(), own.end(), std::greater_equal()) == own.end(), "launches are out of order");
    require(wrapped || own.size() == last, "a launch is lost");
  }
  // Each thread may have been inside a call, or between erasing a chunk's events and counting them.
  const uint64_t slack = wrapped ? kThreads * kInChunk : 0;
  require(trace.launches + slack >= total && trace.launches <= total + kThreads + 1 + slack, "the count is wrong");
  unlink("trace.bin");
  return wrapped;
}

}  // namespace
}  // namespace gputrace

int main(int, char** arguments) {
  void* shared = mmap(nullptr, sizeof(gputrace::Counts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  std::mt19937 random(1);
  int round = 0, wrapped = 0;
  try {
    for (; round < atoi(arguments[1]); ++round)
      wrapped += gputrace::kill_one(*new (shared) gputrace::Counts, 1 + random() % atoi(arguments[2]), random);
  } catch (const std::exception& error) {
    fprintf(stderr, "round %d: %s\n", round, error.what());
    return 1;
  }
  printf("%d %d\n", round, wrapped);
}
