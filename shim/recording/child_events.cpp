#include "shim/recording/child_events.hpp"

#include "shim/recording/definitions.hpp"

namespace gputrace::shim {
namespace {

struct Latest {
  wire::Id ids[512];
  size_t count;
};
PER_TRACE(Latest, latest);

}  // namespace

void record_child_event(int pid, wire::ChildAction action, int signal) {
  const wire::ChildEvent event{{}, ticks(), pid, action, signal};
  wire::Id& id = latest.ids[latest.count++ % std::size(latest.ids)];
  if (auto* oldest = session.writer.find<wire::ChildEvent>(id))
    *oldest = event;
  else
    id = define(event);
  session.writer.update_clock();
}

}  // namespace gputrace::shim
