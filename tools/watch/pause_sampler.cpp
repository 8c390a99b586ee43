#include "tools/watch/pause_sampler.hpp"

#include <random>

#include "tools/attach/remote_python.hpp"
#include "tools/attach/thread_status.hpp"
#include "tools/watch/background.hpp"
#include "tools/watch/cpu_shortage.hpp"
#include "tools/watch/saved_samples.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/writer/clock.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr size_t kMostStacks = 1024;
// Fewer samples than this show nothing, and are not saved.
constexpr uint32_t kFewestSamples = 5;

}  // namespace

class PauseSampler::Sampled {
 public:
  Sampled(ProcessId id, std::string trace_path, uint64_t nonce)
      : id_(id), path_(std::move(trace_path)), nonce_(nonce), memory_(id.pid) {}

  bool is_present() const { return memory_.is_in_use(); }

  // Returns whether the job may be in a pause, which a second look must confirm.
  bool take_first_look() {
    if (!find_records() || !read_at(pulse_offset_, pulse_)) return false;
    count_ended_pauses();
    if (Clock::now() >= next_chores_) do_chores();
    return has_steps_ && pulse_.is_known == 0 && pulse_.clocked != given_up_on_;
  }

  void take_second_look() {
    if (!is_still_paused()) return;
    if (!python_) {
      const std::vector<MappedFile> files = mapped_files(id_.pid);
      python_.emplace(files, AddressSpace(files, memory_), memory_);
    }
    const std::map<int, uint64_t> states = python_->thread_states();
    auto state = states.find(pulse_.thread);
    if (state == states.end()) state = states.find(main_thread_);
    if (state == states.end()) return;
    std::vector<Frame> frames;
    for (const RemotePython::Position& position : python_->positions(state->second)) {
      if (const std::optional<Frame>& frame = frame_at(position)) frames.push_back(*frame);
    }
    if (frames.empty() || !is_still_paused()) return;
    if (open_began_ != pulse_.clocked) open_.clear();
    open_began_ = pulse_.clocked;
    open_.push_back(std::move(frames));
    // Stop sampling a very long pause, or an idle process would be sampled for ever.
    constexpr size_t kMostInOnePause = 256;
    if (open_.size() == kMostInOnePause) given_up_on_ = pulse_.clocked;
  }

  void finish() {
    if (pulse_offset_ != 0 && read_at(pulse_offset_, pulse_)) count_ended_pauses();
    save();
  }

 private:
  template <class T>
  bool read_at(uint64_t offset, T& into) const {
    return pread(trace_->get(), &into, sizeof into, static_cast<off_t>(offset)) == sizeof into;
  }

  // A process that had only probed puts a new file in the place of its small one.
  bool open_full_trace(wire::Header& header) {
    if (!file_) trace_.emplace(open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    if (!read_header(trace_->get(), header) || header.identity.nonce != nonce_ ||
        (header.flags & wire::kOnlyProbed) != 0)
      return false;
    if (!file_) file_.emplace(kSamplesFile, path_, trace_->get(), nonce_);
    return true;
  }

  bool find_records() {
    if (pulse_offset_ != 0 && steps_offset_ != 0) return true;
    if (Clock::now() < next_search_) return false;
    next_search_ = Clock::now() + 100ms;
    wire::Header header;
    if (!open_full_trace(header)) return false;
    main_thread_ = header.identity.pid;
    wire::Definition head{};
    while (searched_ < header.definitions_used && read_at(header.definitions.offset + searched_, head) &&
           head.size >= sizeof head && head.type != wire::Type::kUnfinished) {
      const uint64_t body = header.definitions.offset + searched_ + sizeof head;
      if (head.type == wire::Type::kPulse) pulse_offset_ = body;
      if (head.type == wire::Type::kStepTimes) steps_offset_ = body;
      searched_ += wire::align8(head.size);
    }
    return pulse_offset_ != 0 && steps_offset_ != 0;
  }

  bool is_still_paused() const {
    wire::Pulse now;
    return read_at(pulse_offset_, now) && now.clocked == pulse_.clocked && now.is_known == 0;
  }

  const std::optional<Frame>& frame_at(const RemotePython::Position& position) {
    const auto [known, is_new] = frames_.try_emplace({position.code, position.offset});
    if (is_new) known->second = python_->resolve(position);
    return known->second;
  }

  // Only once a pause has ended does the shim say what it was.
  void count_ended_pauses() {
    if (open_.empty() || pulse_.clocked == open_began_) return;
    for (const auto& pause : pulse_.pauses) {
      if (pause.began != open_began_) continue;
      for (std::vector<Frame>& frames : open_) count(pause.total, std::move(frames));
      open_.clear();
    }
    // The shim moves its clock a moment before it lists the pause.
    if (std::exchange(missed_began_, open_began_) == open_began_) open_.clear();
  }

  void count(wire::Id total, std::vector<Frame> frames) {
    uint64_t key = total;
    for (const Frame& frame : frames) key = mix(hash_text(frame.file, key), frame.line);
    if (stacks_.size() >= kMostStacks)
      std::erase_if(stacks_, [](const auto& entry) { return entry.second.count < kFewestSamples; });
    if (stacks_.size() >= kMostStacks && !stacks_.contains(key)) return;
    ++stacks_.try_emplace(key, SampledStack{total, 0, std::move(frames)}).first->second.count;
    ++unsaved_samples_;
  }

  // The pulse has a thread's id in the job's own PID namespace.
  int outer_id_of(int thread) const {
    if (thread == main_thread_) return id_.pid;
    for (const int outer : numbered_entries(proc_path(id_.pid, "task").c_str())) {
      if (innermost_id(thread_status(id_.pid, outer), outer) == thread) return outer;
    }
    return id_.pid;
  }

  // Only time in which steps were made counts, so that the job's start does not.
  void measure_cpu(const wire::StepTimes& steps) {
    if (measured_thread_ == 0) measured_thread_ = outer_id_of(pulse_.thread);
    if (steps.measured_steps == std::exchange(measured_steps_, steps.measured_steps)) return;
    const wire::CpuShortage now = read_cpu_shortage(id_.pid, measured_thread_);
    if (const auto before = std::exchange(counters_, now); before && now.queued_ns >= before->queued_ns) {
      shortage_.watched_ns += now.watched_ns - before->watched_ns;
      shortage_.queued_ns += now.queued_ns - before->queued_ns;
      shortage_.throttled_ns += std::max<int64_t>(now.throttled_ns - before->throttled_ns, 0);
    }
  }

  void do_chores() {
    next_chores_ = Clock::now() + (has_steps_ ? 500ms : 50ms);
    wire::StepTimes steps{};
    has_steps_ = read_at(steps_offset_, steps) && steps.open_step >= steps.first_step + kWarmUpSteps;
    if (has_steps_) measure_cpu(steps);
    if (Clock::now() < next_save_) return;
    // Thousands of ranks may share one server.
    next_save_ = Clock::now() + (file_->is_remote() ? 60s : 2s);
    save();
    // Code may have been freed, and other code have taken its address.
    frames_.clear();
  }

  void save() {
    const bool is_short_of_cpu = shortage_.queued_ns > shortage_.watched_ns / 10 && shortage_.watched_ns != saved_ns_;
    if (!file_ || (unsaved_samples_ < kFewestSamples && !is_short_of_cpu)) return;
    std::vector<const SampledStack*> stacks;
    stacks.reserve(stacks_.size());
    for (const auto& [key, stack] : stacks_) stacks.push_back(&stack);
    save_samples(*file_, shortage_, std::move(stacks));
    unsaved_samples_ = 0;
    saved_ns_ = shortage_.watched_ns;
  }

  ProcessId id_;
  std::string path_;
  uint64_t nonce_;
  RemoteMemory memory_;
  std::optional<Descriptor> trace_;
  std::optional<SideFile> file_;
  std::optional<RemotePython> python_;
  std::map<std::pair<uint64_t, int>, std::optional<Frame>> frames_;

  uint64_t searched_ = sizeof(wire::Definition);
  uint64_t pulse_offset_ = 0;
  uint64_t steps_offset_ = 0;
  int main_thread_ = 0;
  wire::Pulse pulse_{};
  bool has_steps_ = false;

  std::vector<std::vector<Frame>> open_;  // Seen in the pause that began at `open_began_`.
  uint64_t open_began_ = 0;
  uint64_t missed_began_ = 0;
  uint64_t given_up_on_ = 0;
  std::map<uint64_t, SampledStack> stacks_;
  uint32_t unsaved_samples_ = 0;

  int measured_thread_ = 0;
  uint64_t measured_steps_ = 0;
  std::optional<wire::CpuShortage> counters_;
  wire::CpuShortage shortage_{};
  int64_t saved_ns_ = 0;

  Clock::time_point next_search_;
  Clock::time_point next_chores_;
  Clock::time_point next_save_;
};

PauseSampler::PauseSampler() = default;
PauseSampler::~PauseSampler() = default;

void PauseSampler::add(ProcessId id, const std::string& trace_path, uint64_t nonce) {
  const std::lock_guard lock(mutex_);
  arrivals_.emplace_back(id, trace_path, nonce);
  if (!thread_.joinable()) thread_ = std::jthread([this](const std::stop_token& stop) { sample(stop); });
}

void PauseSampler::finish() {
  thread_.request_stop();
  if (thread_.joinable()) thread_.join();
  for (Sampled& process : sampled_) process.finish();
  sampled_.clear();
}

void PauseSampler::take_samples() {
  {
    const std::lock_guard lock(mutex_);
    sampled_.splice(sampled_.end(), arrivals_);
  }
  sampled_.remove_if([](Sampled& process) {
    if (process.is_present()) return false;
    process.finish();
    return true;
  });
  std::vector<Sampled*> paused;
  for (Sampled& process : sampled_) {
    if (process.take_first_look()) paused.push_back(&process);
  }
  // A job that keeps calling has moved on by then.
  if (!paused.empty()) std::this_thread::sleep_for(500us);
  for (Sampled* process : paused) process->take_second_look();
}

void PauseSampler::sample(const std::stop_token& stop) {
  // A steady beat could fall in step with the job's own.
  std::minstd_rand random(static_cast<uint32_t>(Clock::now().time_since_epoch().count()));
  std::uniform_real_distribution<double> jitter(0.5, 1.5);
  for (std::chrono::nanoseconds pause = 0ms; sleep_for(stop, pause * jitter(random));) {
    const int64_t cpu_before_ns = clock_ns(CLOCK_THREAD_CPUTIME_ID);
    try {
      take_samples();
    } catch (const std::exception&) {
      // Out of memory, most likely. The job must not lose its supervisor over that.
      return;
    }
    // About 1 % of one core, but for the first look at a process, which reads symbol tables.
    const std::chrono::nanoseconds cost(clock_ns(CLOCK_THREAD_CPUTIME_ID) - cpu_before_ns);
    pause = std::clamp<std::chrono::nanoseconds>(100 * cost, 20ms, 250ms);
  }
}

}  // namespace gputrace
