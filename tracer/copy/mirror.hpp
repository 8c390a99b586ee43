// Keeps a file up to date with a trace that is being written, by plain writes of what has changed.
#pragma once

#include "tracer/copy/format.hpp"

namespace gputrace {

class Mirror {
 public:
  // `trace` is a mapping of `size` bytes, which hold all of its regions.
  Mirror(const char* trace, uint64_t size);
  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;
  ~Mirror();

  // Copies at most about `budget` bytes of each ring, newest first. Returns an errno, after which it may be tried
  // again.
  int update(int file, uint64_t budget, bool writer_gone);
  // Whether the last update left nothing out for lack of budget.
  bool caught_up() const { return caught_up_; }
  // Makes the next update write everything, as to an empty file.
  void start_over();

 private:
  void take_ring(wire::RingIndex index, uint64_t budget, wire::CopyHeader& next);
  bool take_chunk(uint64_t offset, uint32_t size);
  void take_pages(uint64_t offset, uint64_t size);
  int write_changes(int file, uint64_t offset, uint64_t size);
  int write_header(int file, const wire::CopyHeader& next);
  int flush(int file);
  bool& is_unwritten(uint64_t offset) const;

  const char* trace_;
  uint64_t size_;
  char* image_;  // What the file is to hold, then a flag for each page that has yet to be written.
  wire::CopyHeader written_{};
  bool caught_up_ = false;
  bool needs_flush_ = false;
};

}  // namespace gputrace
