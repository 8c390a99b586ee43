// A pack: this header, then for each process a PackEntry and the end of its trace, compressed with zstd. If the process
// has more events, a longer form follows in a frame that zstd skips. A report on a large job reads only the short ones.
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
// How much of a trace pack_entry() can use.
inline constexpr Tail kPackedTail{16384, Tail::kAll};
// The short form is lengthened until `is_enough` holds of it. The long one takes what is left of 128 KiB.
std::string pack_entry(Trace& trace, const std::function<bool(Trace)>& is_enough = {});
// What is readable of a cut-off pack is listed, and the rest reported in `problems`.
std::vector<Source> list_pack(const std::string& path, int file, std::vector<std::string>& problems);
// The short form has at least what `is_enough` asked for, whatever `tail` says.
std::string unpack(const Source& source, int file, Tail tail);

}  // namespace gputrace
