#include "analyzers/sources/stream_order.hpp"

#include <algorithm>

namespace gputrace {
namespace {

// Further streams are lumped together as one that never finishes.
constexpr size_t kMostStreams = 1024;
constexpr size_t kOverflow = kMostStreams - 1;

}  // namespace

bool Horizon::covers(const Horizon& other) const {
  for (size_t stream = 0; stream < other.ticks_.size(); ++stream) {
    if (at(stream) < other.ticks_[stream]) return false;
  }
  return true;
}

void Horizon::reach(size_t stream, uint64_t ticks) {
  ticks_.resize(std::max(ticks_.size(), stream + 1));
  ticks_[stream] = std::max(ticks_[stream], ticks);
}

void Horizon::merge(const Horizon& other) {
  ticks_.resize(std::max(ticks_.size(), other.ticks_.size()));
  for (size_t stream = 0; stream < other.ticks_.size(); ++stream)
    ticks_[stream] = std::max(ticks_[stream], other.ticks_[stream]);
}

size_t StreamOrder::index_of(const StreamKey& key) {
  if (const auto known = indices_.find(key); known != indices_.end()) return known->second;
  if (streams_.size() == kMostStreams) return kOverflow;
  Stream& stream = streams_.emplace_back(Stream{key, std::make_shared<Horizon>()});
  if (const auto created = created_.find(key); created != created_.end()) stream.blocking = created->second;
  if (std::get<1>(key) == wire::kPerThreadStream) stream.blocking = true;
  if (stream.is_legacy() || stream.blocking == true) taking_turns_.push_back(streams_.size() - 1);
  return indices_[key] = streams_.size() - 1;
}

// PyTorch makes over a hundred streams that it never uses, so a stream gets its index only when it is used.
void StreamOrder::note_creation(const StreamKey& key, bool blocking) {
  created_[key] = blocking;
  const auto known = indices_.find(key);
  if (known == indices_.end()) return;
  // The handle of a destroyed stream has come round again.
  streams_[known->second].blocking = blocking;
  std::erase(taking_turns_, known->second);
  if (blocking) taking_turns_.push_back(known->second);
}

// The legacy stream waits for all blocking streams of its device, and each of those waits for it.
void StreamOrder::take_turn(size_t stream, uint64_t ticks) {
  const Stream& own = streams_[stream];
  if (!own.is_legacy() && own.blocking != true) return;
  for (const size_t other : taking_turns_) {
    if (streams_[other].device() == own.device() && streams_[other].is_legacy() != own.is_legacy())
      add_dependency(stream, position(other, ticks));
  }
}

void StreamOrder::wait_for_event(size_t stream, uint64_t event) {
  if (const Horizon* mark = mark_of(event)) add_dependency(stream, *mark);
}

void StreamOrder::add_dependency(size_t stream, const Horizon& horizon) {
  auto after = std::make_shared<Horizon>(*streams_[stream].after);
  after->merge(horizon);
  streams_[stream].after = std::move(after);
}

Horizon StreamOrder::position(size_t stream, uint64_t ticks) const {
  Horizon horizon = *streams_[stream].after;
  if (stream != kOverflow) horizon.reach(stream, ticks);
  return horizon;
}

Horizon StreamOrder::whole_device(int device, uint64_t ticks) const {
  Horizon horizon;
  for (size_t stream = 0; stream < streams_.size(); ++stream) {
    if (streams_[stream].device() != device || stream == kOverflow) continue;
    horizon.merge(*streams_[stream].after);
    horizon.reach(stream, ticks);
  }
  return horizon;
}

const Horizon* StreamOrder::mark_of(uint64_t event) const {
  const auto found = marks_.find(event);
  return found != marks_.end() ? &found->second : nullptr;
}

bool StreamOrder::is_finished(const Event& work) const {
  const auto key = stream_of(work);
  const auto known = key ? indices_.find(*key) : indices_.end();
  return known != indices_.end() && finished.covers(known->second, work.begin);
}

}  // namespace gputrace
