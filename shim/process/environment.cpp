#include "shim/process/environment.hpp"

#include <sys/resource.h>

#include "shim/recording/definitions.hpp"
#include "shim/recording/session.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constinit Next<int(const char*, const char*, int)> next_setenv("setenv");
constinit Next<int(const char*)> next_unsetenv("unsetenv");
constinit Next<int(char*)> next_putenv("putenv");

constexpr std::string_view kWatched[] = {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"};
constexpr uint32_t kMostChanges = 256;

struct Changes {
  wire::MaskChange* latest[std::size(kWatched)];
  uint64_t children[std::size(kWatched)];
  uint32_t count;
};
PER_TRACE(Changes, changes);

// Differs after a child has been started, whether or not it has ended since.
uint64_t children_fingerprint() {
  rusage usage{};
  getrusage(RUSAGE_CHILDREN, &usage);
  uint64_t fingerprint = usage.ru_minflt;
  const Descriptor threads(open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  for_each_entry(threads.get(), [&](const char* thread) {
    char buffer[1024];
    PathText path;
    const std::string_view children =
        read_small_file((path << "/proc/self/task/" << thread << "/children").c_str(), buffer);
    if (!children.empty()) fingerprint += hash_text(children);
    return true;
  });
  return fingerprint;
}

void note_change(size_t which) {
  const Restore keep_errno(errno);
  const NoCancellation no_cancellation;
  if (python.layout == nullptr && is_traced_process()) prepare_unwinder();
  const Note note;
  if (!note) return;
  const char* value = variable(kWatched[which]);
  const wire::MaskChange change{
      {}, ticks(), 0, exact_site(), text_id(kWatched[which]), value != nullptr ? text_id(value) : 0};
  // A launcher may set the mask for thousands of children; after a while only the latest value is kept.
  if (changes.count++ < kMostChanges || changes.latest[which] == nullptr) {
    changes.latest[which] = session.writer.find<wire::MaskChange>(session.writer.define(change));
  } else {
    *changes.latest[which] = change;
  }
  if (!session.cuda_ready) return;
  changes.children[which] = children_fingerprint();
  session.mask_unsettled = true;
}

template <class Change>
int change_variable(const char* entry, Change change) {
  const std::string_view text = entry != nullptr ? entry : "";
  const auto* watched = std::find(std::begin(kWatched), std::end(kWatched), slice(text, 0, text.find('=')));
  if (watched == std::end(kWatched)) return change();
  const auto fingerprint = [&] { return variable(*watched) != nullptr ? hash_text(variable_text(*watched)) : 0; };
  const uint64_t before = fingerprint();
  const int result = change();
  if (fingerprint() != before) note_change(watched - std::begin(kWatched));
  return result;
}

}  // namespace

void settle_mask_change() {
  const Note note;
  if (!note || !session.mask_unsettled.exchange(false)) return;
  const uint64_t children = children_fingerprint();
  for (size_t which = 0; which < std::size(kWatched); ++which) {
    wire::MaskChange* change = changes.latest[which];
    if (change == nullptr || change->next_use_ticks != 0) continue;
    change->children_started = children != changes.children[which];
    change->next_use_ticks = ticks();
  }
}

extern "C" {

[[gnu::visibility("default")]] int setenv(const char* name, const char* value, int replace) noexcept {
  return change_variable(name, [&] { return next_setenv.get()(name, value, replace); });
}

[[gnu::visibility("default")]] int unsetenv(const char* name) noexcept {
  return change_variable(name, [&] { return next_unsetenv.get()(name); });
}

[[gnu::visibility("default")]] int putenv(char* entry) noexcept {
  return change_variable(entry, [&] { return next_putenv.get()(entry); });
}
}

}  // namespace gputrace::shim
