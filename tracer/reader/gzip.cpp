#include "tracer/reader/gzip.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <zlib.h>

#include <memory>

#include "tracer/inspect/small_file.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

using Stream = std::unique_ptr<gzFile_s, decltype(&gzclose)>;

// zlib closes the descriptor that it is given, and passes on what is not gzipped as it is.
Stream open_stream(int file) {
  lseek(file, 0, SEEK_SET);
  return {gzdopen(fcntl(file, F_DUPFD_CLOEXEC, 0), "rb"), gzclose};
}

std::string_view read_next(const Stream& stream, std::span<char> buffer) {
  return {buffer.data(), static_cast<size_t>(std::max(gzread(stream.get(), buffer.data(), buffer.size()), 0))};
}

}  // namespace

bool is_gzipped(int file) {
  const Stream stream = open_stream(file);
  return stream && gzdirect(stream.get()) == 0;
}

std::string_view read_content_start(int file, std::span<char> buffer) { return read_next(open_stream(file), buffer); }

int gunzip(const std::string& path, int file, uint64_t room) {
  const auto failure = [&] { return InputError(fmt::format("cannot unpack {}: {}", path, strerror(errno))); };
  const Descriptor content(memfd_create("gunzipped", MFD_CLOEXEC));
  const Stream stream = open_stream(file);
  if (!content || !stream) throw failure();
  std::string buffer(1 << 20, '\0');
  for (std::string_view part; !(part = read_next(stream, buffer)).empty(); room -= part.size()) {
    if (part.size() > room) {
      throw InputError(fmt::format("{} takes gzipped input over {} MiB, which is the limit; run gunzip on it first",
                                   path, limits::kUnpackedTrace >> 20));
    }
    if (write(content.get(), part.data(), part.size()) != std::ssize(part)) throw failure();
  }
  int status = Z_OK;
  gzerror(stream.get(), &status);
  if (status == Z_DATA_ERROR) throw InputError(fmt::format("{} is a damaged gzip file; copy it again", path));
  if (status != Z_OK && status != Z_BUF_ERROR) throw failure();
  const int kept = fcntl(content.get(), F_DUPFD_CLOEXEC, 0);
  if (kept < 0) throw failure();
  return kept;
}

}  // namespace gputrace
