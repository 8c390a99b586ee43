#include "tools/watch/call_activity.hpp"

#include <algorithm>

#include "tracer/format/definitions.hpp"
#include "tracer/format/results.hpp"
#include "tracer/inspect/process_status.hpp"
#include "tracer/reader/limits.hpp"

namespace gputrace {
namespace {

using wire::Kind;

constexpr wire::RingIndex kRings[] = {wire::kCallRing, wire::kCollectiveRing};

bool is_poll(Kind kind) {
  return kind == Kind::kPollStream || kind == Kind::kPollEvent || kind == Kind::kAwaitCommunicator;
}

bool is_call(Kind kind) { return !wire::carries<wire::Span, wire::Late>(kind); }

// These may take long because they compile code. Any other call that does not return is waiting.
bool may_compile(Kind kind) {
  return kind == Kind::kModuleLoad || kind == Kind::kKernelQuery || kind == Kind::kCreateContext;
}

template <class T>
bool read_at(int file, uint64_t offset, T& into) {
  return pread(file, &into, sizeof into, static_cast<off_t>(offset)) == sizeof into;
}

uint64_t chunk_offset(const wire::Ring& ring, uint64_t index) { return ring.region.offset + index * ring.chunk_size; }

}  // namespace

bool shows_activity(const wire::Event& event) {
  return is_call(event.kind) && !is_poll(event.kind) && event.kind != Kind::kSelectDevice;
}

bool CallActivity::Thread::has_open_poll() const {
  return is_poll(last_call.kind) &&
         (last_call.result == cuda_result::kNotReady || last_call.result == nccl_result::kInProgress);
}

CallActivity::CallActivity(const std::string& trace_path)
    : path_(trace_path), file_(open(trace_path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!read_header(file_.get(), header_)) header_ = {};
}

// At its first GPU work, a process that had only probed puts a new file in the place of its small one.
void CallActivity::follow_to_full_trace() {
  const Descriptor present(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (wire::Header header; read_header(present.get(), header) && header.identity.nonce == header_.identity.nonce)
    dup3(present.get(), file_.get(), O_CLOEXEC);
}

bool CallActivity::refresh() {
  if ((header_.flags & wire::kOnlyProbed) != 0) follow_to_full_trace();
  if (!read_header(file_.get(), header_)) header_ = {};
  const uint64_t before = latest_activity_;
  // For a busy process, the newest chunks settle it.
  for (const wire::RingIndex index : kRings) {
    const wire::Ring& ring = header_.rings[index];
    if (ring.tickets != 0 && ring.chunk_count != 0) read_chunk(ring, (ring.tickets - 1) % ring.chunk_count);
  }
  threads_.clear();
  if (latest_activity_ != before) return true;
  for (const wire::RingIndex index : kRings) read_owned_chunks(header_.rings[index], owned_[index]);
  return latest_activity_ != before;
}

void CallActivity::read_owned_chunks(const wire::Ring& ring, OwnedChunks& owned) {
  if (ring.chunk_count > wire::kLargestFile / wire::kHeaderSize) return;
  // A thread may have had its ticket, but not yet its chunk, when we last looked.
  constexpr uint64_t kOverlap = 4;
  const uint64_t unseen =
      std::min({ring.tickets - owned.tickets_seen + kOverlap, ring.tickets, uint64_t{ring.chunk_count}});
  for (uint64_t ticket = ring.tickets - unseen; ticket < ring.tickets; ++ticket) {
    const uint64_t index = ticket % ring.chunk_count;
    const bool is_recent = ring.tickets - ticket <= kOverlap;
    wire::Chunk chunk{};
    if (is_recent || (read_at(file_.get(), chunk_offset(ring, index), chunk) && chunk.owned != 0))
      owned.indexes.insert(index);
  }
  owned.tickets_seen = ring.tickets;
  std::erase_if(owned.indexes, [&](uint64_t index) { return !read_chunk(ring, index); });
}

// Returns whether a thread owns it.
bool CallActivity::read_chunk(const wire::Ring& ring, uint64_t index) {
  struct {
    wire::Chunk head;
    char records[(4 << 10) - sizeof(wire::Chunk)];
  } chunk{};
  if (ring.chunk_size != sizeof chunk || !read_at(file_.get(), chunk_offset(ring, index), chunk)) return false;
  std::string_view rest = slice({chunk.records, sizeof chunk.records}, 0, chunk.head.used);
  while (rest.size() >= sizeof(wire::Event)) {
    wire::Event event{};
    memcpy(&event, rest.data(), sizeof event);
    if (event.size < sizeof event) break;
    note(event, chunk.head.owned != 0);
    rest = slice(rest, event.size);
  }
  return chunk.head.owned != 0;
}

void CallActivity::note(const wire::Event& event, bool is_owned) {
  if (shows_activity(event)) latest_activity_ = std::max({latest_activity_, event.begin, event.end});
  if (!is_owned || !is_call(event.kind)) return;
  Thread& thread = threads_[event.thread];
  thread.is_blocked |= event.result == wire::kNotReturned && !may_compile(event.kind);
  if (event.begin >= thread.last_call.begin) thread.last_call = event;
}

std::vector<int> CallActivity::python_lines(wire::Site site) const {
  std::vector<int> lines;
  wire::PythonFrame frame{};
  for (wire::Id id = site.python; id != 0 && lines.size() < limits::kFrames; id = frame.caller) {
    if (!read_at(file_.get(), header_.definitions.offset + id * uint64_t{8} + sizeof(wire::Definition), frame)) break;
    lines.push_back(frame.line);
  }
  std::ranges::reverse(lines);
  return lines;
}

}  // namespace gputrace
