// Makes a large job out of two real ranks, by copying them under other rank numbers, hosts and GPUs.
#include <fmt/core.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <zstd.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "tracer/format/hash.hpp"
#include "tracer/inspect/small_file.hpp"
#include "tracer/reader/event_filter.hpp"
#include "tracer/reader/pack.hpp"
#include "tracer/writer/run_identity.hpp"
#include "tracer/writer/trace_writer.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

constexpr int kRanksPerHost = 8;

struct Copying {
  std::string usual;  // The trace or pack that every rank but the culprit is a copy of.
  std::string odd;
  std::string folder;
  int ranks;

  bool is_culprit(int rank) const { return rank == ranks * 2 / 3; }
};

std::string contents_of(const std::string& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

wire::Header& header_in(std::string& trace) { return *reinterpret_cast<wire::Header*>(trace.data()); }

template <class Record>
void for_each_record(std::string& trace, auto change) {
  const wire::Header& header = header_in(trace);
  for (size_t offset = sizeof(wire::Definition); offset < header.definitions_used;) {
    auto* record = reinterpret_cast<wire::Definition*>(&trace[header.definitions.offset + offset]);
    if (record->type == Record::kType) change(*reinterpret_cast<Record*>(record + 1));
    offset += wire::align8(record->size);
  }
}

void renumber(std::string& trace, int rank, int ranks) {
  wire::Identity& identity = header_in(trace).identity;
  identity.nonce = mix(identity.run_started_ns, rank);
  identity.pid = 1000 + rank % kRanksPerHost;
  identity.rank = rank;
  identity.local_rank = rank % kRanksPerHost;
  identity.world_size = ranks;
  set_field(identity.host, fmt::format("node{}", rank / kRanksPerHost));
  set_field(identity.boot_id, fmt::format("boot{}", rank / kRanksPerHost));
  for_each_record<wire::Communicator>(trace, [&](wire::Communicator& member) {
    member.rank = rank;
    member.size = ranks;
  });
  for_each_record<wire::Device>(
      trace, [&](wire::Device& device) { set_field(device.uuid, fmt::format("GPU-{}-{}", rank, device.smi_index)); });
}

int create_trace(const Copying& job, int rank) {
  return open(fmt::format("{}/trace.rank{}.bin", job.folder, rank).c_str(), O_RDWR | O_CREAT | O_EXCL, 0600);
}

// What the writer never touched stays a hole.
void write_trace(std::string& trace, const Descriptor& file) {
  const wire::Header& header = header_in(trace);
  const uint64_t defined = header.definitions.offset + header.definitions_used;
  const uint64_t rest = header.definitions.offset + header.definitions.size;
  if (write_fully(file.get(), trace.data(), defined, 0) != 0 ||
      write_fully(file.get(), trace.data() + rest, trace.size() - rest, rest) != 0)
    throw InputError(fmt::format("cannot write a trace: {}", strerror(errno)));
}

void copy_traces(const Copying& job) {
  std::string usual = contents_of(job.usual), odd = contents_of(job.odd);
  for (int rank = 0; rank < job.ranks; ++rank) {
    std::string& trace = job.is_culprit(rank) ? odd : usual;
    renumber(trace, rank, job.ranks);
    write_trace(trace, Descriptor(create_trace(job, rank)));
  }
}

// The two forms of a pack's only process.
class PackedRank {
 public:
  explicit PackedRank(const std::string& path) {
    const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
    std::vector<std::string> problems;
    const Source source = list_pack(path, file.get(), problems).at(0);
    short_form_ = unpack(source, file.get(), {0, 0});
    long_form_ = unpack(source, file.get(), {});
    filter_events(long_form_);
  }

  std::string entry_as(int rank, int ranks) {
    renumber(short_form_, rank, ranks);
    renumber(long_form_, rank, ranks);
    const std::string longer = compress(long_form_, short_form_);
    const uint32_t skipped[] = {ZSTD_MAGIC_SKIPPABLE_START, static_cast<uint32_t>(longer.size())};
    const std::string frames = compress(short_form_, {}).append(bytes_of(skipped, 2)).append(longer);
    const PackEntry entry{frames.size(), {}, header_in(short_form_)};
    return std::string(bytes_of(&entry)) + frames;
  }

 private:
  std::string compress(std::string_view bytes, std::string_view known) {
    std::string frame(ZSTD_compressBound(bytes.size()), '\0');
    ZSTD_CCtx_setParameter(context_.get(), ZSTD_c_checksumFlag, 1);
    ZSTD_CCtx_refPrefix(context_.get(), known.data(), known.size());
    frame.resize(ZSTD_compress2(context_.get(), frame.data(), frame.size(), bytes.data(), bytes.size()));
    return frame;
  }

  std::string short_form_;
  std::string long_form_;
  std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context_{ZSTD_createCCtx(), ZSTD_freeCCtx};
};

void copy_packs(const Copying& job) {
  const auto copy_every_other_host = [&](int first) {
    PackedRank usual(job.usual), odd(job.odd);
    for (int host = first; host < job.ranks / kRanksPerHost; host += 2) {
      std::ofstream pack(fmt::format("{}/trace.node{}.pack", job.folder, host), std::ios::binary);
      pack << pack_start(kRanksPerHost);
      for (int rank = host * kRanksPerHost; rank < (host + 1) * kRanksPerHost; ++rank)
        pack << (job.is_culprit(rank) ? odd : usual).entry_as(rank, job.ranks);
    }
  };
  const std::jthread second(copy_every_other_host, 1);
  copy_every_other_host(0);
}

// This process poses as the trace's writer, and moves its clock on so that the last call is always recent.
[[noreturn]] void keep_alive(std::string& trace, const Copying& job, int rank) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  renumber(trace, rank, job.ranks);
  wire::Header& header = header_in(trace);
  identify_process(header.identity);
  header.identity.rank = rank;
  header.identity.world_size = job.ranks;
  set_field(header.identity.run_id, variable_text("GPUTRACE_RUN_ID"));
  const Descriptor file(create_trace(job, rank));
  flock(file.get(), LOCK_EX);
  write_trace(trace, file);
  void* mapping = mmap(nullptr, trace.size(), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  for (wire::Clock& clock = static_cast<wire::Header*>(mapping)->clock;; std::this_thread::sleep_for(200ms)) {
    const int64_t now = clock_ns(CLOCK_REALTIME);
    clock.origin_ns += now - std::exchange(clock.last_seen_ns, now);
  }
}

void copy_live_traces(const Copying& job) {
  std::string trace = contents_of(job.usual);
  for (int rank = 0; rank < job.ranks; ++rank) {
    if (fork() == 0) keep_alive(trace, job, rank);
  }
  wait(nullptr);
}

}  // namespace
}  // namespace gputrace

int main(int count, char** arguments) try {
  using namespace gputrace;
  const std::map<std::string_view, void (*)(const Copying&)> forms{
      {"traces", copy_traces}, {"packs", copy_packs}, {"live", copy_live_traces}};
  if (count != 6 || !forms.contains(arguments[1]) || !parse_integer(arguments[5]))
    throw InputError("usage: copy_ranks traces|packs|live USUAL_RANK CULPRIT FOLDER RANKS");
  forms.at(arguments[1])({arguments[2], arguments[3], arguments[4], parse_integer(arguments[5]).value_or(0)});
} catch (const std::exception& problem) {
  fprintf(stderr, "copy_ranks: %s\n", problem.what());
  return 1;
}
