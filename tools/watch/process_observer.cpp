#include "tools/watch/process_observer.hpp"

#include <algorithm>
#include <thread>

#include "tools/attach/occupation.hpp"
#include "tools/attach/thread_status.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;

// A loop that polls is now and then caught between two polls, so it gets further chances to be found in its place.
template <class Condition>
bool holds_at_some_glance(Condition condition) {
  constexpr int kGlances = 3;
  for (int glance = 0; glance < kGlances; ++glance) {
    if (glance != 0) std::this_thread::sleep_for(2ms);
    if (condition()) return true;
  }
  return false;
}

bool has_helpers_name(std::string_view name) {
  return name == "cuda-EvtHandlr" || name.starts_with("NCCL ") || name.starts_with("pt_nccl_");
}

bool starts_helpers(const MappedFile* library) {
  const std::string_view name = library != nullptr ? base_name(library->path) : "";
  return name.starts_with("libcuda.so") || name.starts_with("libnccl");
}

// One stack may go deeper than the other, as when the poll is made by a function that the loop calls.
bool are_on_same_lines(const std::vector<Frame>& innermost_first, const std::vector<int>& outermost_first) {
  const auto depth = static_cast<ptrdiff_t>(std::min(innermost_first.size(), outermost_first.size()));
  return depth != 0 && std::equal(outermost_first.begin(), outermost_first.begin() + depth, innermost_first.rbegin(),
                                  [](int line, const Frame& frame) { return line == frame.line; });
}

}  // namespace

std::unique_ptr<ProcessObserver> ProcessObserver::open(ProcessId id) {
  std::string trace_path = trace_among(mapped_files(id.pid), id.start);
  if (trace_path.empty()) return nullptr;
  auto observer = std::make_unique<ProcessObserver>(id, std::move(trace_path));
  const wire::Header& header = observer->calls_.header();
  const bool is_recording = header.identity.process_start == id.start && (header.flags & wire::kUsedGpu) != 0;
  return is_recording && observer->is_present() ? std::move(observer) : nullptr;
}

ProcessObserver::ProcessObserver(ProcessId id, std::string trace_path)
    : id_(id), trace_path_(std::move(trace_path)), memory_(id.pid), calls_(trace_path_) {}

bool ProcessObserver::is_present() const {
  const auto status = process_status(id_.pid);
  return status && status->start == id_.start && !status->is_dying && memory_.is_in_use();
}

bool ProcessObserver::check_for_calls() {
  if (!calls_.refresh()) return false;
  for (auto& [id, thread] : threads_) thread.looked_ns = 0;
  idle_ = {};
  return true;
}

void ProcessObserver::find_new_threads() {
  const std::vector<int> listed = numbered_entries(proc_path(id_.pid, "task").c_str());
  const std::set<int> ids(listed.begin(), listed.end());
  std::erase_if(threads_, [&](const auto& entry) { return !ids.contains(entry.first); });
  if (python_ && ids.size() == threads_.size()) return;
  const std::vector<MappedFile> files = mapped_files(id_.pid);
  if (!python_) {
    const AddressSpace space(files, memory_);
    python_.emplace(files, space, memory_);
    origins_.emplace(files, space, memory_);
  }
  for (const int id : ids) {
    if (!threads_.contains(id)) threads_[id] = meet_thread(id, files);
  }
}

ProcessObserver::Thread ProcessObserver::meet_thread(int id, const std::vector<MappedFile>& files) const {
  const std::string status = thread_status(id_.pid, id);
  Thread thread;
  thread.sighted.id = innermost_id(status, id);
  thread.sighted.is_main = id == id_.pid;
  thread.sighted.name = status_field(status, "Name");
  thread.is_helper = !thread.sighted.is_main && (has_helpers_name(thread.sighted.name) ||
                                                 starts_helpers(file_at(files, origins_->origin_of(id, files))));
  return thread;
}

void ProcessObserver::look(IdleMeter::Excused& excused) {
  find_new_threads();
  const std::map<int, uint64_t> states = python_->thread_states();
  runnable_threads_ = 0;
  for (auto& [id, thread] : threads_) {
    const auto state = states.find(thread.sighted.id);
    look_at(id, thread, state != states.end() ? state->second : 0);
    if (thread.is_helper || thread.is_waiting) excused[id_.pid].push_back(id);
  }
}

void ProcessObserver::look_at(int id, Thread& thread, uint64_t python_state) {
  const bool was_waiting = std::exchange(thread.is_waiting, is_waiting(thread, python_state));
  // There can be hundreds of native threads. Their CPU time is part of the process's, and nothing more is known.
  if (python_state == 0 && !thread.sighted.is_main) {
    thread.sighted.python.clear();
    thread.looked_ns = 0;
    return;
  }
  const ThreadUsage usage = ThreadUsage::read(id_.pid, id).value_or(ThreadUsage{});
  if (usage.is_runnable && !thread.is_waiting && !thread.is_helper) ++runnable_threads_;
  const int64_t now = clock_ns(CLOCK_MONOTONIC);
  const int64_t elapsed_ns = now - thread.looked_ns;
  const bool is_busy = usage.cpu_ns - thread.cpu_ns > idle_allowance_ns(elapsed_ns);
  if (thread.sighted.is_main) {
    thread.sighted.occupation = thread.looked_ns != 0 && is_busy ? Occupation::kBusy : occupation_of(id_.pid, id);
    exception_ = python_state != 0 ? python_->exception_in_flight(python_state) : std::nullopt;
  }
  const auto is_in_place = [&] { return fingerprint_of(id, python_state) == thread.fingerprint; };
  const bool goes_on_waiting = was_waiting && thread.is_waiting;
  if (thread.looked_ns != 0 && (goes_on_waiting || (!is_busy && holds_at_some_glance(is_in_place)))) {
    thread.sighted.still_ns += elapsed_ns;
  } else {
    thread.sighted.still_ns = 0;
    thread.fingerprint = fingerprint_of(id, python_state);
    thread.sighted.python = python_stack(python_state);
  }
  thread.cpu_ns = usage.cpu_ns;
  thread.looked_ns = now;
}

bool ProcessObserver::is_waiting(const Thread& thread, uint64_t python_state) const {
  const auto recorded = calls_.threads().find(thread.sighted.id);
  if (recorded == calls_.threads().end()) return false;
  const CallActivity::Thread& calls = recorded->second;
  if (calls.is_blocked) return true;
  if (!calls.has_open_poll()) return false;
  // A thread may poll between pieces of real work. Only its Python frames can show that it does nothing else.
  if (calls.last_call.site.python == 0 || python_state == 0)
    return calls.last_call.kind == wire::Kind::kAwaitCommunicator;
  const std::vector<int> lines = calls_.python_lines(calls.last_call.site);
  return holds_at_some_glance([&] { return are_on_same_lines(python_stack(python_state), lines); });
}

// Without Python frames, only a thread that never wakes is known to make no progress.
uint64_t ProcessObserver::fingerprint_of(int id, uint64_t python_state) const {
  if (python_state != 0) return python_->progress_fingerprint(python_state);
  return hash_text(status_field(thread_status(id_.pid, id), "voluntary_ctxt_switches"));
}

std::vector<Frame> ProcessObserver::python_stack(uint64_t python_state) const {
  std::vector<Frame> frames;
  if (python_state == 0) return frames;
  for (const RemotePython::Position& position : python_->positions(python_state)) {
    if (auto frame = python_->resolve(position)) frames.push_back(std::move(*frame));
  }
  return frames;
}

SightedProcess ProcessObserver::sighting(const ProcessTree& tree, const IdleMeter::Excused& excused) {
  const std::vector<ProcessId> family = tree.family_of(id_);
  const int64_t idle_ns = family.empty() ? 0 : idle_.measure(family, excused, runnable_threads_);
  // `gputrace attach` holds a process for a moment too.
  const char state = process_status(id_.pid).value_or(ProcessStatus{}).state;
  const bool is_stopped = state == 'T' || (std::exchange(was_held_, state == 't') && state == 't');
  SightedProcess sighting{clock_ns(CLOCK_REALTIME), idle_ns, is_stopped, {}, exception_};
  for (const auto& [id, thread] : threads_) {
    if (thread.sighted.is_main || !thread.sighted.python.empty()) sighting.threads.push_back(thread.sighted);
  }
  std::stable_partition(sighting.threads.begin(), sighting.threads.end(), std::mem_fn(&SightedThread::is_main));
  return sighting;
}

}  // namespace gputrace
