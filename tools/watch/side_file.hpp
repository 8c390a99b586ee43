// A file beside a trace, in which what `gputrace run` saw of the process outlives the job.
#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "tracer/inspect/side_file_names.hpp"
#include "tracer/values/frame.hpp"

namespace gputrace {

class SideFile {
 public:
  static constexpr size_t kLargest = 256 << 10;

  // `trace_file` is the open trace at that path.
  SideFile(std::string_view kind, const std::string& trace_path, int trace_file, uint64_t nonce);

  uint64_t nonce() const { return nonce_; }
  // The trace is only a spool file, and this one goes where its copy does.
  bool is_remote() const { return !destination_.empty(); }
  // Replaces the earlier one in one step. A failure leaves the earlier one.
  void save(std::string_view bytes) const;
  // Empty if there is none, or it is another user's. Looks only beside the path: whoever reads a spool file by its own
  // name may do so because the network has stalled.
  std::string load() const;
  void remove() const;

 private:
  int open_folder() const;
  int open_own_folder() const;

  std::string_view kind_;
  std::string folder_;
  std::string destination_;
  uint64_t nonce_;
  uid_t owner_ = 0;
  mode_t mode_ = 0600;
};

// A text follows its 32-bit size. A frame is its 32-bit line, its file and its function.
void append_text(std::string& bytes, std::string_view text);
void append_frames(std::string& bytes, const std::vector<Frame>& frames);

// Gives zeroes once the bytes have run out.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  template <class T>
  T value() {
    T result{};
    take(sizeof result).copy(reinterpret_cast<char*>(&result), sizeof result);
    return result;
  }
  std::string text() { return std::string(take(value<uint32_t>())); }
  std::vector<Frame> frames(uint32_t count) {
    std::vector<Frame> result;
    while (result.size() < count && !ran_out_) {
      Frame& frame = result.emplace_back();
      frame.is_python = true;
      frame.line = value<int32_t>();
      frame.file = text();
      frame.function = text();
    }
    return result;
  }
  bool has_more() const { return !rest_.empty(); }
  bool ran_out() const { return ran_out_; }

 private:
  std::string_view take(size_t size) {
    ran_out_ |= size > rest_.size();
    const std::string_view taken = slice(rest_, 0, ran_out_ ? 0 : size);
    rest_ = slice(rest_, size);
    return taken;
  }

  std::string_view rest_;
  bool ran_out_ = false;
};

}  // namespace gputrace
