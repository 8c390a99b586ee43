#include "tracer/reader/pack.hpp"

#include <fmt/core.h>
#include <zstd.h>

#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

constexpr size_t kLargestEntry = 1 << 20;

std::string compress(const std::string& bytes) {
  const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(), ZSTD_freeCCtx);
  ZSTD_CCtx_setParameter(context.get(), ZSTD_c_checksumFlag, 1);
  std::string compressed(ZSTD_compressBound(bytes.size()), '\0');
  const size_t size = ZSTD_compress2(context.get(), compressed.data(), compressed.size(), bytes.data(), bytes.size());
  if (ZSTD_isError(size) != 0) throw InputError(fmt::format("cannot compress a trace: {}", ZSTD_getErrorName(size)));
  compressed.resize(size);
  return compressed;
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
  return size < ZSTD_CONTENTSIZE_ERROR && compressed_size / 2 <= size ? size : 0;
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

std::string pack_entry(Trace& trace) {
  // Collectives are what other nodes' packs are compared with, so they get most of the room.
  for (size_t most_calls = 8192, most_collectives = 65536;;
       most_calls = most_calls * 2 / 3, most_collectives = most_collectives * 2 / 3) {
    trace.keep_latest(most_calls, most_collectives);
    trace.blank_unused_frames();
    const std::string bytes = trace.serialise();
    if (bytes.size() > limits::kUnpackedTrace) {
      throw InputError(fmt::format("{} has more definitions than the {} MiB that a pack takes for one process",
                                   trace.path, limits::kUnpackedTrace >> 20));
    }
    const std::string compressed = compress(bytes);
    if (compressed.size() + sizeof(PackEntry) + sizeof(PackHeader) > kLargestEntry && most_calls > 128) continue;
    PackEntry entry{compressed.size()};
    memcpy(&entry.header, bytes.data(), sizeof entry.header);
    return std::string(reinterpret_cast<const char*>(&entry), sizeof entry) + compressed;
  }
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

std::string unpack(const Source& source, int file) {
  const int pid = source.header.identity.pid;
  const uint64_t size = unpacked_size(file, source.pack_offset, source.pack_size);
  if (size > limits::kUnpackedTrace) {
    throw InputError(fmt::format("in {}, process {} would unpack to over {} MiB, which is the limit", source.path, pid,
                                 limits::kUnpackedTrace >> 20));
  }
  std::string compressed(size != 0 ? source.pack_size : 0, '\0');
  compressed.resize(
      std::max<ssize_t>(pread(file, compressed.data(), compressed.size(), static_cast<off_t>(source.pack_offset)), 0));
  std::string bytes(size, '\0');
  if (size == 0 || ZSTD_decompress(bytes.data(), size, compressed.data(), compressed.size()) != size)
    throw InputError(fmt::format("{} is damaged where it holds process {}", source.path, pid));
  return bytes;
}

}  // namespace gputrace
