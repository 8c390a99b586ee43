#include "shim/python/survey.hpp"

#include "shim/python/collections.hpp"
#include "shim/python/model_names.hpp"
#include "shim/python/monitoring.hpp"
#include "shim/python/objects.hpp"
#include "shim/python/packages.hpp"
#include "shim/python/process_groups.hpp"
#include "shim/recording/session.hpp"

namespace gputrace::shim {
namespace {

std::atomic<bool> is_requested;

int survey(void*) {
  is_requested = false;
  if (!recording() || python.is_initialised() == 0 || this_thread.in_note) return 0;
  const Restore keep_errno(errno);
  const NoCollection no_collection;
  note_packages();
  name_running_module();
  watch_collections();
  const wire::Identity& identity = session.writer.header().identity;
  // A job of one process has no ranks that could diverge, so it need not pay for a callback on each caught exception.
  if (identity.world_size > 1 || identity.first_communicator != 0) {
    note_process_groups();
    start_monitoring();
  }
  return 0;
}

}  // namespace

void request_survey() {
  if (!recording() || is_requested.exchange(true)) return;
  if (python.add_pending_call(survey, nullptr) != 0) is_requested = false;
}

}  // namespace gputrace::shim
