#include "tools/attach/snapshot.hpp"

#include <fmt/core.h>

#include <filesystem>

#include "analyzers/knowledge/knowledge.hpp"
#include "tools/attach/additions.hpp"
#include "tools/attach/thread_status.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/snapshot.hpp"
#include "tracer/inspect/recorded_context.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

std::string link_target(int pid, std::string_view entry) {
  std::error_code error;
  return std::filesystem::read_symlink(proc_path(pid, entry).c_str(), error);
}

}  // namespace

Snapshot::Snapshot(Target target, const Nvml& nvml)
    : target_(std::move(target)),
      memory_(target_.pid),
      space_(target_, memory_),
      python_(target_, space_, memory_),
      executable_(link_target(target_.pid, "exe")),
      directory_(link_target(target_.pid, "cwd")) {
  // If the target is still alive, the memory that was opened is its own, and not that of a later process with its pid.
  if (memory_.is_readable() && target_.is_alive())
    capture_threads();
  else
    problem_ = explain_refusal(target_.pid);
  if (!target_.is_alive()) {
    threads_.clear();
    problem_ = fmt::format("process {} exited while it was being read", target_.pid);
  }
  find_gpus(nvml);
}

void Snapshot::capture_threads() {
  const int pid = target_.pid;
  const std::map<int, uint64_t> states = python_.thread_states();
  for (const int id : numbered_entries(proc_path(pid, "task").c_str())) {
    const std::string status = thread_status(pid, id);
    if (status.empty()) continue;
    const auto state = states.find(innermost_id(status, id));
    Thread thread{id, std::string(status_field(status, "Name")), state != states.end() ? state->second : 0};
    thread.occupation = occupation_of(pid, id);
    if (id == pid && thread.python_state != 0) exception_ = python_.exception_in_flight(thread.python_state);
    std::vector<RemotePython::Position> positions;
    const ThreadCapture capture = capture_thread(pid, id, memory_, [&](const ThreadCapture&) {
      if (thread.python_state != 0) positions = python_.positions(thread.python_state);
    });
    // ptrace also refuses a thread that is just exiting, so only the main thread's refusal is reported.
    if (capture.refused && id == pid) problem_ = "native stacks are incomplete: " + explain_refusal(pid);
    longest_pause_ns_ = std::max(longest_pause_ns_, capture.paused_ns);
    for (const RemotePython::Position& position : positions) {
      if (auto frame = python_.resolve(position)) thread.python.push_back(std::move(*frame));
    }
    thread.native = space_.unwind(id, capture);
    thread.fingerprint = fingerprint_of(thread);
    thread.captured_ns = clock_ns(CLOCK_MONOTONIC);
    threads_.push_back(std::move(thread));
  }
}

void Snapshot::find_gpus(const Nvml& nvml) {
  for (int index = 0; index < nvml.count(); ++index) {
    wire::Device device{};
    wire::MemoryState state{};
    wire::MemoryHolder holders[256];
    if (!nvml.describe(index, device)) continue;
    for (const wire::MemoryHolder& holder : nvml.memory(index, state, holders)) {
      if (holder.pid == target_.pid) gpus_.push_back({index, holder.bytes, std::string(field_text(device.uuid))});
    }
  }
}

// Without Python frames, only a thread that never wakes is known to make no progress.
uint64_t Snapshot::fingerprint_of(const Thread& thread) const {
  if (!thread.python.empty()) return python_.progress_fingerprint(thread.python_state);
  const std::string position = read_proc(target_.pid, fmt::format("task/{}/syscall", thread.id));
  if (position.empty() || position.starts_with("running")) return clock_ns(CLOCK_MONOTONIC);
  return hash_text(status_field(thread_status(target_.pid, thread.id), "voluntary_ctxt_switches"));
}

void Snapshot::look_for_progress() {
  for (Thread& thread : threads_) {
    thread.moved = thread.moved || fingerprint_of(thread) != thread.fingerprint;
    thread.still_ns = thread.moved ? 0 : clock_ns(CLOCK_MONOTONIC) - thread.captured_ns;
  }
}

void Snapshot::add_to(Trace& trace) const {
  Additions additions(trace);
  std::map<const MappedFile*, std::pair<wire::Id, uint64_t>> libraries;
  // A second record of a library would look like a second copy of it.
  const auto recorded = trace.all<wire::Library>();
  const auto library_of = [&](const MappedFile& file) {
    const auto [known, is_new] = libraries.try_emplace(&file);
    if (!is_new) return known->second;
    const wire::Library library = space_.describe(file);
    const auto same = std::find_if(recorded.begin(), recorded.end(), [&](const wire::Library& other) {
      return other.base == library.base && memcmp(other.build_id, library.build_id, sizeof other.build_id) == 0;
    });
    return known->second = {same != recorded.end() ? same->id : additions.define(library, file.path), library.base};
  };
  for (const MappedFile& file : target_.files) {
    if (file.has_code && is_gpu_library(file.path)) library_of(file);
  }
  for (const Thread& thread : threads_) {
    wire::Site site{.python = additions.python_stack(thread.python)};
    for (size_t depth = thread.native.size(); depth-- > 0;) {
      const uint64_t address = thread.native[depth];
      const MappedFile* file = space_.file_at(address - 1);
      const auto [library, base] =
          file != nullptr && file->has_code ? library_of(*file) : std::pair<wire::Id, uint64_t>();
      site.native = additions.define(wire::NativeFrame{{}, site.native, library, address - base});
    }
    additions.define(
        wire::ThreadStack{{}, site, thread.still_ns, thread.id, thread.id == target_.pid, thread.occupation},
        thread.name);
  }
  if (exception_) add_exception_in_flight(trace, additions, *exception_, trace.read_ns);
  for (const Gpu& gpu : gpus_) additions.define(wire::HeldGpu{{}, gpu.bytes, gpu.smi_index}, gpu.uuid);
  additions.define(wire::Snapshot{{}, longest_pause_ns_, !target_.trace_path.empty()}, problem_);
  trace.add_definitions(additions.bytes);
}

Trace Snapshot::as_trace(const std::string& run_id) const {
  wire::Header header{.version = wire::kVersion, .file_size = sizeof header, .identity = target_.identity};
  memcpy(header.magic, wire::kMagic, sizeof header.magic);
  set_field(header.identity.run_id, run_id);
  header.flags = wire::kUsedGpu | (python_.is_unsupported() ? uint32_t{wire::kUnknownPython} : 0);
  header.clock = {0, header.identity.run_started_ns, 1, clock_ns(CLOCK_REALTIME)};
  for (wire::Ring& ring : header.rings) ring.chunk_size = 2 * sizeof(wire::Chunk);
  const std::string_view bytes(reinterpret_cast<const char*>(&header), sizeof header);
  Trace trace(
      fmt::format("process {}", target_.pid),
      [&](uint64_t offset, std::span<char> into) { return slice(bytes, offset).copy(into.data(), into.size()); },
      bytes.size(), [&](const wire::Header&) { return target_.is_alive() ? Liveness::kAlive : Liveness::kEnded; });
  trace.read_on_own_host = true;
  // No definition has the id zero.
  trace.definitions.resize(sizeof(wire::Definition));

  Additions additions(trace);
  const bool is_python = base_name(executable_).starts_with("python");
  additions.define(wire::Command{{},
                                 additions.text(executable_),
                                 additions.text(is_python ? script_in(target_.arguments) : ""),
                                 additions.text(directory_)});
  for (const std::string_view name : kRecordedVariables) {
    if (const auto value = target_.variable(name))
      additions.define(wire::Variable{}, fmt::format("{}={}", name, *value));
  }
  trace.add_definitions(additions.bytes);
  add_to(trace);
  return trace;
}

}  // namespace gputrace
