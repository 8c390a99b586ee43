// Follows a live trace at next to no cost: whether its process still makes calls, and which threads wait in one.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "tracer/format/events.hpp"
#include "tracer/inspect/small_file.hpp"

namespace gputrace {

// False for polls, and for the choice of a device that goes with them; watchdogs do both while nothing moves.
bool shows_activity(const wire::Event& event);

class CallActivity {
 public:
  struct Thread {
    bool is_blocked = false;  // In a call that waits for the GPU or for other ranks.
    wire::Event last_call{};

    // Its last call found the GPU's work, or a communicator, unfinished.
    bool has_open_poll() const;
  };

  explicit CallActivity(const std::string& trace_path);

  // Whether a call that shows activity has begun or returned since the time before.
  bool refresh();

  // All zeroes if the trace cannot be read.
  const wire::Header& header() const { return header_; }
  int file() const { return file_.get(); }
  // By the ids in the trace. Complete only after a refresh that found nothing new.
  const std::map<int32_t, Thread>& threads() const { return threads_; }
  // The line of each Python frame of a site, outermost first.
  std::vector<int> python_lines(wire::Site site) const;

 private:
  // Only these chunks need reading: a thread's last call is in a chunk that it owns, and it gets a new one only by
  // taking a ticket.
  struct OwnedChunks {
    uint64_t tickets_seen = 0;
    std::set<uint64_t> indexes;
  };

  void follow_to_full_trace();
  bool read_chunk(const wire::Ring& ring, uint64_t index);
  void read_owned_chunks(const wire::Ring& ring, OwnedChunks& owned);
  void note(const wire::Event& event, bool is_owned);

  std::string path_;
  Descriptor file_;
  wire::Header header_{};
  OwnedChunks owned_[wire::kRingCount];
  uint64_t latest_activity_ = 0;
  std::map<int32_t, Thread> threads_;
};

}  // namespace gputrace
