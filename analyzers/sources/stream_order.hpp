// The order of a process's work on its streams, and how much of it is known to have finished.
#pragma once

#include <memory>
#include <unordered_map>

#include "analyzers/sources/trace_view.hpp"

namespace gputrace {

// A point in the work of all streams. For each stream's index it holds a tick, and covers the work that was enqueued
// before that.
class Horizon {
 public:
  uint64_t at(size_t stream) const { return stream < ticks_.size() ? ticks_[stream] : 0; }
  bool covers(size_t stream, uint64_t ticks) const { return at(stream) > ticks; }
  bool covers(const Horizon& other) const;
  void reach(size_t stream, uint64_t ticks);
  void merge(const Horizon& other);

 private:
  std::vector<uint64_t> ticks_;
};

class StreamOrder {
 public:
  struct Stream {
    StreamKey key;
    std::shared_ptr<const Horizon> after;  // What it has been told to wait for.
    std::vector<const Event*> launches;    // Of kernels and graphs.
    std::optional<bool> blocking;          // Whether it synchronises with the legacy stream.

    int device() const { return std::get<0>(key); }
    bool is_legacy() const { return std::get<1>(key) == wire::kLegacyStream; }
  };

  size_t index_of(const StreamKey& key);
  const std::vector<Stream>& streams() const { return streams_; }

  void note_creation(const StreamKey& key, bool blocking);
  // Call before anything is put on the stream.
  void take_turn(size_t stream, uint64_t ticks);
  void add_launch(size_t stream, const Event& launch) { streams_[stream].launches.push_back(&launch); }
  void record_event(uint64_t event, size_t stream, uint64_t ticks) { marks_[event] = position(stream, ticks); }
  void wait_for_event(size_t stream, uint64_t event);

  // All that must end before something that is put on the stream at that moment can start.
  Horizon position(size_t stream, uint64_t ticks) const;
  Horizon whole_device(int device, uint64_t ticks) const;
  // Null if the event's recording is unknown.
  const Horizon* mark_of(uint64_t event) const;

  bool is_finished(const Event& work) const;

  // Learned only from the job's own waits and polls, and from CUPTI.
  Horizon finished;

 private:
  void add_dependency(size_t stream, const Horizon& horizon);

  std::map<StreamKey, size_t> indices_;
  std::vector<Stream> streams_;
  std::map<StreamKey, bool> created_;
  std::vector<size_t> taking_turns_;  // The legacy streams, and the blocking ones.
  std::unordered_map<uint64_t, Horizon> marks_;
};

}  // namespace gputrace
