#include "shim/cupti/subscription.hpp"

#include <cstdlib>

#include "shim/base/background_thread.hpp"
#include "shim/base/glibc.hpp"
#include "shim/cupti/callbacks.hpp"
#include "shim/cupti/kernel_runs.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/text.hpp"
#include "tracer/writer/settings.hpp"

namespace gputrace::shim {
namespace {

using wire::CuptiOutcome;

struct Subscription {
  Lock lock;
  CUpti_SubscriberHandle subscriber;
  wire::Id record;
  bool has_flusher;
};
PER_TRACE(Subscription, subscription);

void give_up(CuptiOutcome outcome, std::string_view reason, std::string_view detail = {}) {
  FixedText<1300> message;
  message << reason << detail;
  session.writer.define(wire::CuptiUse{{}, outcome}, message.view());
  FixedText<1400> line;
  if (const Note note; note) complain((line << "recording without CUPTI: " << message.view()).view());
}

void give_up(CUptiResult result) {
  if (result == CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED)
    return give_up(CuptiOutcome::kHeld, "a profiler or debugger holds it");
  const char* name = nullptr;
  cupti.result_name(result, &name);
  give_up(CuptiOutcome::kRefused, "it refused to start, as it does if the driver is too old for it: ",
          name != nullptr ? name : "an unknown error");
}

void flush(uint32_t flags) {
  cupti.flush(flags);
  if (auto* use = session.writer.find<wire::CuptiUse>(subscription.record))
    use->dropped_runs = std::min<uint64_t>(dropped_kernel_runs(), UINT32_MAX);
}

// CUPTI by itself hands over only full buffers, which a slow or stuck job never fills.
void* flush_until_stopped(void*) {
  this_thread.level = Level::kShim;
  for (const timespec pause{0, 250'000'000};;) {
    nanosleep(&pause, nullptr);
    const Holding holding(subscription.lock);
    if (!holding) continue;
    if (subscription.subscriber == nullptr) return subscription.has_flusher = false, nullptr;
    flush(0);
  }
}

}  // namespace

void start_cupti(std::string_view request, std::span<const Api> driver_calls) {
  const std::optional<bool> is_on = parse_switch(request);
  if (request.empty() || !is_on.value_or(true) || subscription.subscriber != nullptr || was_forked_after_init()) return;
  const Restore level(this_thread.level, Level::kShim);
  const std::string_view path = is_on.has_value() ? "" : request;
  if (!path.empty() && !contains(path, "/"))
    return give_up(CuptiOutcome::kAbsent, "GPUTRACE_CUPTI must be 0, 1 or the path of libcupti.so, not ", path);
  if (!load_cupti(path)) {
    return path.empty() ? give_up(CuptiOutcome::kAbsent, "libcupti.so was not found; set GPUTRACE_CUPTI to its path")
                        : give_up(CuptiOutcome::kAbsent, "it cannot be loaded from ", path);
  }
  CUpti_SubscriberHandle subscriber = nullptr;
  if (const CUptiResult result = cupti.subscribe(&subscriber, on_cupti_callback, nullptr)) return give_up(result);
  if (const CUptiResult result = start_kernel_runs()) return cupti.unsubscribe(subscriber), give_up(result);
  enable_callbacks(subscriber, driver_calls);
  // Registered after CUPTI's own exit handlers, so it runs before them.
  if (static bool registered; !std::exchange(registered, true)) on_exit([](int, void*) { stop_cupti(); }, nullptr);

  const Holding holding(subscription.lock);
  subscription.record = session.writer.define(wire::CuptiUse{{}, CuptiOutcome::kStarted});
  subscription.subscriber = subscriber;
  if (!subscription.has_flusher) subscription.has_flusher = start_background_thread(flush_until_stopped);
}

// Without cuptiFinalize, which would wait for all of the job's GPU work.
void stop_cupti() {
  if (!is_traced_process()) return;
  const Restore keep_errno(errno);
  const Restore level(this_thread.level, Level::kShim);
  const Holding holding(subscription.lock);
  if (!holding || subscription.subscriber == nullptr) return;
  cupti.disable_activity(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
  flush(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  cupti.unsubscribe(std::exchange(subscription.subscriber, nullptr));
}

}  // namespace gputrace::shim
