#include "tools/attach/injection.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <filesystem>
#include <thread>

#include "tools/attach/address_space.hpp"
#include "tools/attach/remote_call.hpp"
#include "tracer/arch/stopped_thread.hpp"
#include "tracer/inspect/injection.hpp"

namespace gputrace {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

uint64_t symbol_in(const Target& target, std::initializer_list<std::string_view> libraries, std::string_view name) {
  const RemoteMemory memory(target.pid);
  const AddressSpace space(target, memory);
  for (const MappedFile& file : target.files) {
    const auto is_named = [&](std::string_view prefix) { return base_name(file.path).starts_with(prefix); };
    if (!file.has_code || std::none_of(libraries.begin(), libraries.end(), is_named)) continue;
    if (const uint64_t address = space.symbol(file, name)) return address;
  }
  return 0;
}

// The shim in one process, which records for as long as this object lives.
class InjectedShim {
 public:
  explicit InjectedShim(Target target)
      : target_(std::move(target)), memory_(open(proc_path(target_.pid, "mem").c_str(), O_RDWR | O_CLOEXEC)) {
    // The descriptor refers to whichever process had the pid when it was opened, so check that this is still the
    // target.
    if (!is_alive()) fail("it has exited");
    if (!memory_) throw InputError(explain_refusal(target_.pid));
  }
  InjectedShim(const InjectedShim&) = delete;
  InjectedShim& operator=(const InjectedShim&) = delete;
  ~InjectedShim() {
    if (!beat_.joinable()) return;
    write(offsetof(Injection, stop), uint32_t{1});
    if (!await([&] { return state() != Injection::kStarting && state() != Injection::kRecording; }, 10s) && is_alive())
      fprintf(stderr, "gputrace: process %d will restore its calls when it next gets to run\n", target_.pid);
  }

  void load(const std::string& shim) {
    if (!find_shared_state()) {
      if (std::error_code error;
          !std::filesystem::equivalent(shim, fmt::format("/proc/{}/root{}", target_.pid, shim), error))
        fail(fmt::format("it cannot see {}; install gputrace in its container and attach from there", shim));
      const uint64_t loader = symbol_in(target_, {"libc.so", "libc-2.", "libdl"}, "dlopen");
      if (loader == 0) fail("it has no dlopen");
      call(loader, shim, RTLD_NOW | RTLD_LOCAL);
    }
    if (!await([&] { return find_shared_state() && state() >= Injection::kIdle && state() <= Injection::kFailed; },
               10s))
      fail("it did not load the shim; its user must be able to read " + shim);
  }

  void start(const std::string& run_id, const std::string& cupti) {
    if (state() == Injection::kStarting || state() == Injection::kRecording) fail("another gputrace is recording it");
    Injection request{};
    set_field(request.run_id, run_id);
    write(offsetof(Injection, run_id), request.run_id);
    set_field(request.cupti, cupti);
    write(offsetof(Injection, cupti), request.cupti);
    write(offsetof(Injection, stop), uint32_t{0});
    call(symbol_in(target_, {"libgputrace"}, "gputrace_inject"));
    beat_ = std::jthread([this](const std::stop_token& stop) {
      for (uint32_t beat = 1; !stop.stop_requested(); std::this_thread::sleep_for(20ms))
        write(offsetof(Injection, heartbeat), ++beat);
    });
    await([&] { return state() == Injection::kRecording || state() == Injection::kFailed; }, 30s);
    if (state() != Injection::kRecording) fail("the shim could not start a trace; the job's stderr may say why");
  }

  bool is_alive() const { return target_.is_alive(); }

 private:
  [[noreturn]] void fail(const std::string& reason) const {
    throw InputError(
        fmt::format("cannot inject into process {}: {}", target_.pid, is_alive() ? reason : "it has exited"));
  }

  template <class Condition>
  bool await(Condition condition, Clock::duration patience, Clock::duration pause = 10ms) const {
    for (const auto deadline = Clock::now() + patience; is_alive() && Clock::now() < deadline;
         std::this_thread::sleep_for(pause)) {
      if (condition()) return true;
    }
    return false;
  }

  void call(uint64_t function, std::string_view text = {}, uint64_t number = 0) const {
    if (!await([&] { return start_remote_call(target_, function, text, number); }, 3s, 50ms))
      fail("no thread is at a safe point, which is asleep outside the loader and the allocator");
  }

  // While the loader is still mapping the shim, its address may not be final; so it is looked up afresh each time.
  bool find_shared_state() {
    Target again(target_.pid);
    if (again.identity.process_start != target_.identity.process_start) fail("it has exited");
    target_ = std::move(again);
    shared_ = symbol_in(target_, {"libgputrace"}, "gputrace_injection");
    return shared_ != 0;
  }

  Injection::State state() const {
    Injection::State value{};
    return pread(memory_.get(), &value, sizeof value, static_cast<off_t>(shared_)) > 0 ? value : Injection::kLoading;
  }

  // The write fails only if the process is gone, which await() notices.
  template <class T>
  bool write(size_t offset, const T& value) const {
    return pwrite(memory_.get(), &value, sizeof value, static_cast<off_t>(shared_ + offset)) > 0;
  }

  Target target_;
  Descriptor memory_;
  uint64_t shared_ = 0;
  std::jthread beat_;
};

}  // namespace

void record_by_injection(const std::vector<Target>& workers, const std::string& shim, const std::string& run_id,
                         const std::string& cupti, std::optional<double> seconds) {
  if (!arch::kCanDivert) {
    throw InputError("--inject works only on x86-64. Attach without it, or start the job again under `gputrace run`");
  }
  sigset_t endings, before;
  sigemptyset(&endings);
  for (const int signal : {SIGINT, SIGTERM}) sigaddset(&endings, signal);
  pthread_sigmask(SIG_BLOCK, &endings, &before);
  {
    std::deque<InjectedShim> shims;
    for (const Target& worker : workers) {
      if (worker.has_whole_trace || contains(worker.variable("LD_PRELOAD").value_or(""), "libgputrace")) continue;
      if (!worker.uses_gpu_libraries())
        throw InputError(
            fmt::format("process {} has not loaded CUDA or NCCL, so there is nothing to record", worker.pid));
      shims.emplace_back(worker).load(shim);
    }
    for (InjectedShim& injected : shims) injected.start(run_id, cupti);
    if (!shims.empty() && !seconds) fputs("gputrace: recording; press Ctrl-C to stop and report\n", stderr);
    const auto start = Clock::now();
    constexpr timespec kTick{0, 20'000'000};
    while (std::any_of(shims.begin(), shims.end(), std::mem_fn(&InjectedShim::is_alive)) &&
           (!seconds || std::chrono::duration<double>(Clock::now() - start).count() < *seconds)) {
      if (sigtimedwait(&endings, nullptr, &kTick) > 0) break;
    }
  }
  pthread_sigmask(SIG_SETMASK, &before, nullptr);
}

}  // namespace gputrace
