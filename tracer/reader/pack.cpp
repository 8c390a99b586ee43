#include "tracer/reader/pack.hpp"

#include <fmt/core.h>
#include <zstd.h>

#include "tracer/reader/event_filter.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr size_t kLargestEntry = 128 << 10;
constexpr Tail kShortestForm{256, 128}, kLongestShortForm{16384, 8192}, kLongForm{8192, 100'000};
constexpr size_t kExactCollectives = 2048;
// A reader that wants fewer calls than this gets the short form.
constexpr size_t kWorthTheLongForm = 30'000;
constexpr size_t kMostAddedByLongForm = 16 << 20;

struct SkippedFrame {
  uint32_t magic = ZSTD_MAGIC_SKIPPABLE_START;
  uint32_t size;
};

// What `bytes` shares with `known` takes no room.
std::string compress(std::string_view bytes, std::string_view known = {}) {
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  ZSTD_CCtx_refPrefix(context.get(), known.data(), known.size());
  const size_t room = ZSTD_compressBound(bytes.size());
  const std::unique_ptr<char[]> compressed(new char[room]);
  const size_t size = ZSTD_compress2(context.get(), compressed.get(), room, bytes.data(), bytes.size());
  if (ZSTD_isError(size) != 0) throw InputError(fmt::format("cannot compress a trace: {}", ZSTD_getErrorName(size)));
  return {compressed.get(), size};
}

// Empty if the frame is damaged, or would be larger than `most`.
std::string decompress(std::string_view frame, uint64_t most, std::string_view known = {}) {
  static thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                         ZSTD_freeDCtx);
  const uint64_t size = ZSTD_getFrameContentSize(frame.data(), frame.size());
  if (size > most) return {};
  std::string bytes(size, '\0');
  ZSTD_DCtx_reset(context.get(), ZSTD_reset_session_and_parameters);
  ZSTD_DCtx_refPrefix(context.get(), known.data(), known.size());
  if (ZSTD_decompressDCtx(context.get(), bytes.data(), size, frame.data(), frame.size()) != size) return {};
  return bytes;
}

Trace end_of(const Trace& trace, Tail tail) {
  Trace end = trace.copy();
  end.keep_latest(tail.calls, tail.collectives);
  end.blank_unused_frames();
  return end;
}

size_t event_count(const Trace& trace) { return trace.calls.size() + trace.collectives.size() + trace.spans.size(); }

Trace short_form(const Trace& trace, const std::function<bool(Trace)>& is_enough) {
  Trace longest = end_of(trace, kLongestShortForm);
  longest.drop_repeated_polls();
  for (Tail tail = kShortestForm; tail.calls < kLongestShortForm.calls; tail = {tail.calls * 4, tail.collectives * 4}) {
    Trace end = end_of(longest, tail);
    if (!is_enough || is_enough(end.copy())) return end;
  }
  return longest;
}

// Shortens the trace until it fits. Calls are dropped before collectives, which other nodes' packs are compared with.
// Empty if the result would be no longer than the short form.
std::string long_form(Trace& trace, const Trace& brief, std::string_view known, size_t room) {
  for (Tail tail = kLongForm;;) {
    if (trace.calls.size() > tail.calls) trace.drop_repeated_polls();
    trace.keep_latest(std::max(tail.calls, brief.calls.size()), std::max(tail.collectives, brief.collectives.size()));
    if (event_count(trace) <= event_count(brief)) return {};
    trace.round_older_collectives(kExactCollectives);
    trace.blank_unused_frames();
    std::string bytes = trace.serialise();
    filter_events(bytes);
    std::string frame = compress(bytes, known);
    if (frame.size() <= room && bytes.size() <= known.size() + kMostAddedByLongForm) return frame;
    if (tail.calls == 0) return {};
    const double share = std::min(static_cast<double>(room) / static_cast<double>(frame.size()), 0.8);
    tail = {static_cast<size_t>(static_cast<double>(std::min(tail.calls, trace.calls.size())) * share * share),
            static_cast<size_t>(static_cast<double>(std::min(tail.collectives, trace.collectives.size())) * share)};
  }
}

template <class Record>
bool read_record(int file, uint64_t offset, Record& record) {
  return pread(file, &record, sizeof record, static_cast<off_t>(offset)) == sizeof record;
}

// What the entry says that it unpacks to; zero if it does not start like one of ours.
uint64_t unpacked_size(int file, uint64_t offset, uint64_t compressed_size) {
  char start[18];  // The longest header of a zstd frame.
  if (!read_record(file, offset, start)) return 0;
  const uint64_t size = ZSTD_getFrameContentSize(start, sizeof start);
  return size < ZSTD_CONTENTSIZE_ERROR && compressed_size / 2 <= size + kLargestEntry ? size : 0;
}

class PackLister {
 public:
  PackLister(const std::string& path, int file)
      : path_(path), file_(file), length_(static_cast<uint64_t>(lseek(file, 0, SEEK_END))) {}

  // Packs that were joined with cat are read one after the other.
  void list() {
    do {
      const PackHeader header = read_header();
      for (uint32_t index = 0; index < header.count; ++index) {
        if (!add_entry(header.version)) {
          throw InputError(
              fmt::format("{} is cut off or damaged after {} of its {} processes", path_, index, header.count));
        }
      }
    } while (offset_ < length_);
  }

  std::vector<Source> sources;

 private:
  PackHeader read_header() {
    PackHeader header{};
    const bool whole = read_record(file_, offset_, header);
    if (std::string_view(header.magic, sizeof header.magic) != kPackMagic)
      throw InputError(fmt::format("{} is damaged: other bytes follow its last process", path_));
    if (header.version > wire::kVersion) {
      throw InputError(fmt::format("{} has pack format {}, but this gputrace reads only up to {}; upgrade gputrace",
                                   path_, header.version, wire::kVersion));
    }
    if (!whole) throw InputError(fmt::format("{} is a pack cut off inside its header", path_));
    if (header.count == 0) throw InputError(fmt::format("{} is damaged: it claims to hold no process", path_));
    offset_ += sizeof header;
    return header;
  }

  bool add_entry(uint32_t version) {
    PackEntry entry{};
    if (!read_record(file_, offset_, entry)) return false;
    offset_ += sizeof entry;
    if (offset_ > length_ || entry.compressed_size > length_ - offset_ || entry.header.version != version ||
        memcmp(entry.header.magic, wire::kMagic, sizeof wire::kMagic) != 0)
      return false;
    if (sources.size() == limits::kPackedProcesses)
      throw InputError(fmt::format("{} holds more than {} processes, which is the limit", path_, sources.size()));
    // An entry that is too large by itself is refused when it is read, and takes no memory.
    if (const uint64_t size = unpacked_size(file_, offset_, entry.compressed_size); size <= limits::kUnpackedTrace) {
      unpacked_ += size;
      compressed_ += size != 0 ? entry.compressed_size : 0;
    }
    if (unpacked_ > limits::kUnpackedTrace + limits::kPackRatio * compressed_) {
      throw InputError(
          fmt::format("{} would unpack to over {} times its size, which is the limit", path_, limits::kPackRatio));
    }
    sources.push_back({path_, parse_header(path_, {reinterpret_cast<const char*>(&entry.header), sizeof entry.header}),
                       offset_, entry.compressed_size});
    offset_ += entry.compressed_size;
    return true;
  }

  const std::string& path_;
  int file_;
  uint64_t length_;
  uint64_t offset_ = 0;
  uint64_t compressed_ = 0;
  uint64_t unpacked_ = 0;
};

}  // namespace

std::string pack_start(uint32_t count) {
  PackHeader header{{}, wire::kVersion, count};
  kPackMagic.copy(header.magic, sizeof header.magic);
  return {reinterpret_cast<const char*>(&header), sizeof header};
}

std::string pack_entry(Trace& trace, const std::function<bool(Trace)>& is_enough) {
  Trace brief = short_form(trace, is_enough);
  const size_t events_in_trace = event_count(trace);
  if (event_count(brief) < events_in_trace) brief.header.flags |= wire::kIsShortened;
  const std::string bytes = brief.serialise();
  if (bytes.size() > limits::kUnpackedTrace) {
    throw InputError(fmt::format("{} has more definitions than the {} MiB that a pack takes for one process",
                                 trace.path, limits::kUnpackedTrace >> 20));
  }
  std::string frames = compress(bytes);
  // Even a process with very many definitions gets some room for its events.
  const size_t used =
      std::min(frames.size() + sizeof(PackHeader) + sizeof(PackEntry) + sizeof(SkippedFrame), kLargestEntry / 8 * 7);
  trace.header.flags &= ~wire::kIsShortened;
  if (const std::string longer =
          event_count(brief) < events_in_trace ? long_form(trace, brief, bytes, kLargestEntry - used) : "";
      !longer.empty()) {
    const SkippedFrame head{.size = static_cast<uint32_t>(longer.size())};
    frames.append(reinterpret_cast<const char*>(&head), sizeof head).append(longer);
  }
  PackEntry entry{frames.size()};
  memcpy(&entry.header, bytes.data(), sizeof entry.header);
  return std::string(reinterpret_cast<const char*>(&entry), sizeof entry) + frames;
}

std::vector<Source> list_pack(const std::string& path, int file, std::vector<std::string>& problems) {
  PackLister lister(path, file);
  try {
    lister.list();
  } catch (const InputError& problem) {
    if (lister.sources.empty()) throw;
    problems.emplace_back(problem.what());
  }
  return std::move(lister.sources);
}

std::string unpack(const Source& source, int file, Tail tail) {
  const int pid = source.header.identity.pid;
  const uint64_t size = unpacked_size(file, source.pack_offset, source.pack_size);
  if (size > limits::kUnpackedTrace) {
    throw InputError(fmt::format("in {}, process {} would unpack to over {} MiB, which is the limit", source.path, pid,
                                 limits::kUnpackedTrace >> 20));
  }
  std::string compressed(size != 0 ? source.pack_size : 0, '\0');
  compressed.resize(
      std::max<ssize_t>(pread(file, compressed.data(), compressed.size(), static_cast<off_t>(source.pack_offset)), 0));
  const size_t short_size =
      std::min(ZSTD_findFrameCompressedSize(compressed.data(), compressed.size()), compressed.size());
  std::string bytes = decompress(slice(compressed, 0, short_size), size);
  const std::string_view longer = slice(compressed, short_size + sizeof(SkippedFrame));
  if (!bytes.empty() && !longer.empty() && tail.calls >= kWorthTheLongForm) {
    bytes = decompress(longer, size + kMostAddedByLongForm, bytes);
    if (!restore_events(bytes)) bytes.clear();
  }
  if (bytes.empty()) throw InputError(fmt::format("{} is damaged where it holds process {}", source.path, pid));
  return bytes;
}

}  // namespace gputrace
