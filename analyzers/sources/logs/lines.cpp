#include "analyzers/sources/logs/lines.hpp"

#include <fcntl.h>
#include <fmt/core.h>
#include <iconv.h>
#include <unistd.h>
#include <zlib.h>

#include <memory>

#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

constexpr size_t kBlock = 256 << 10;
constexpr std::string_view kHardSpace = "\u00a0";  // As in what is copied from a web page.

class Splitter {
 public:
  explicit Splitter(const std::function<void(uint64_t, std::string_view)>& use) : use_(use) {}

  void add(std::string_view block) {
    for (size_t end = 0; (end = block.find('\n')) != std::string_view::npos; block.remove_prefix(end + 1)) {
      give(begun_.empty() ? block.substr(0, end) : begun_.append(block.substr(0, end)));
      begun_.clear();
      ++number_;
    }
    begun_ += block;
    if (begun_.size() < limits::kLogLine) return;
    // A progress bar may go on for hours without a newline.
    const size_t overwritten = begun_.rfind('\r');
    const size_t done = overwritten != std::string::npos && begun_.size() - overwritten < limits::kLogLine
                            ? overwritten + 1
                            : begun_.size();
    give(slice(begun_, 0, done));
    begun_.erase(0, done);
  }

  void finish() {
    if (!begun_.empty()) give(begun_);
  }

 private:
  void give(std::string_view line) {
    do {
      const std::string_view part = take_until(line, '\r');
      use_(number_, contains(part, "\033") || contains(part, kHardSpace) ? made_plain(part) : part);
    } while (!line.empty());
  }

  std::string_view made_plain(std::string_view line) {
    plain_.clear();
    while (!line.empty()) {
      plain_ += take_until(line, '\033');
      if (line.starts_with('[')) line = slice(slice(line, line.find_first_not_of("0123456789;?", 1)), 1);
    }
    for (size_t at = 0; (at = plain_.find(kHardSpace, at)) != std::string::npos;)
      plain_.replace(at, kHardSpace.size(), " ");
    return plain_;
  }

  const std::function<void(uint64_t, std::string_view)>& use_;
  uint64_t number_ = 1;
  std::string begun_, plain_;
};

// PowerShell redirects output as UTF-16. Blocks have an even length, so at worst one splits a surrogate pair, which no
// wording contains.
std::string from_utf16(std::string_view block, const char* encoding) {
  std::string text(block.size() * 2, '\0');
  char *from = const_cast<char*>(block.data()), *to = text.data();
  size_t left = block.size(), room = text.size();
  iconv_t converter = iconv_open("UTF-8//IGNORE", encoding);
  if (reinterpret_cast<intptr_t>(converter) == -1) throw InputError("this system cannot read UTF-16; save it as UTF-8");
  iconv(converter, &from, &left, &to, &room);
  iconv_close(converter);
  text.resize(text.size() - room);
  return text;
}

}  // namespace

bool read_lines(const std::string& path, const std::function<void(uint64_t, std::string_view)>& use,
                const std::function<void(uint64_t)>& progress) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(
      path == "-" ? gzdopen(fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0), "rb") : gzopen(path.c_str(), "rbe"), gzclose);
  if (!file) throw InputError(fmt::format("cannot read {}: {}", path, strerror(errno)));
  Splitter splitter(use);
  const auto buffer = std::make_unique_for_overwrite<char[]>(kBlock);
  const char* wide_encoding = nullptr;
  bool is_first = true;
  for (int got = 0; (got = gzread(file.get(), buffer.get(), kBlock)) > 0; is_first = false) {
    std::string_view block(buffer.get(), got);
    if (is_first && (block.starts_with("\xff\xfe") || block.starts_with("\xfe\xff"))) {
      wide_encoding = block.front() == '\xff' ? "UTF-16LE" : "UTF-16BE";
      block.remove_prefix(2);
    }
    if (is_first && block.starts_with("\ufeff")) block.remove_prefix(3);
    splitter.add(wide_encoding != nullptr ? from_utf16(block, wide_encoding) : block);
    progress(gzdirect(file.get()) != 0 ? gztell(file.get()) : gzoffset(file.get()));
  }
  splitter.finish();
  int error = Z_OK;
  gzerror(file.get(), &error);
  if (error == Z_ERRNO) throw InputError(fmt::format("cannot read {}: {}", path, strerror(errno)));
  return error == Z_OK;
}

}  // namespace gputrace
