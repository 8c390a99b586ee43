#include "shim/recording/driver_log.hpp"

#include "shim/recording/session.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {
namespace {

struct HeldMessages {
  struct {
    wire::Failure head;
    char text[512];
  } latest[4];
  std::atomic<size_t> count;
};
PER_TRACE(HeldMessages, held);

}  // namespace

void hold_driver_message(std::string_view message) {
  const Note note;
  if (!note) return;
  auto& slot = held.latest[held.count++ % std::size(held.latest)];
  slot.head = {
      .kind = wire::FailureKind::kDriverLog, .thread = static_cast<int32_t>(syscall(SYS_gettid)), .ticks = ticks()};
  set_field(slot.text, message);
}

void write_held_driver_messages() {
  if (held.count == 0) return;
  const Note note;
  if (!note) return;
  const size_t count = held.count.exchange(0);
  for (size_t index = count - std::min(count, std::size(held.latest)); index < count; ++index) {
    const auto& slot = held.latest[index % std::size(held.latest)];
    note.write_failure(slot.head, {}, {}, field_text(slot.text));
  }
}

}  // namespace gputrace::shim
