// A pack: this header, then for each process a PackEntry and its trace, compressed with zstd.
#pragma once

#include "tracer/reader/catalogue.hpp"

namespace gputrace {

inline constexpr std::string_view kPackMagic = "GPUTPACK";

struct PackHeader {
  char magic[8];
  uint32_t version;
  uint32_t count;
};

struct PackEntry {
  uint64_t compressed_size;
  uint64_t reserved[7];
  wire::Header header;  // Repeated here, so that listing a pack needs no decompression.
};

std::string pack_start(uint32_t count);
// Drops the trace's older events until the entry takes at most 1 MiB, as far as that is possible.
std::string pack_entry(Trace& trace);

// What is readable of a cut-off pack is listed, and the rest reported in `problems`.
std::vector<Source> list_pack(const std::string& path, int file, std::vector<std::string>& problems);
std::string unpack(const Source& source, int file);

}  // namespace gputrace
