// The least that any tracer of this kind can cost: two timestamps and a 64-byte store into a mapped file.
#include <benchmark/benchmark.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <memory>

#include "tracer/writer/clock.hpp"

namespace {

struct Record {
  uint64_t begin;
  uint64_t fields[6];
  uint64_t end;
};

constexpr size_t kBytes = 16 << 20;  // About the size of a default trace's call ring.
constexpr size_t kRecords = kBytes / sizeof(Record);

Record* map_ring() {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(tmpfile(), fclose);
  if (file == nullptr || ftruncate(fileno(file.get()), kBytes) != 0) return nullptr;
  void* mapping = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file.get()), 0);
  if (mapping == MAP_FAILED) return nullptr;
  std::fill_n(static_cast<Record*>(mapping), kRecords, Record{});
  return static_cast<Record*>(mapping);
}

void floor_cost(benchmark::State& state) {
  static Record* const ring = map_ring();
  if (ring == nullptr) return state.SkipWithError("cannot map a temporary file");
  // Chooses the clock that the shim would.
  gputrace::wire::Clock clock{};
  gputrace::ClockCalibration().start(clock);
  uint64_t count = 0;
  for ([[maybe_unused]] auto iteration : state) {
    Record& record = ring[count++ % kRecords];
    record = {gputrace::ticks(), {count, count, count, count, count, count}, 0};
    benchmark::ClobberMemory();
    record.end = gputrace::ticks();
  }
}
BENCHMARK(floor_cost);

}  // namespace
