#include "shim/hooks/absent_driver.hpp"

#include <dlfcn.h>

#include "shim/api/table.hpp"
#include "shim/cuda/machine.hpp"

namespace gputrace::shim {

void note_if_driver_was_absent() {
  if (has_called_cuda() || session.phase == Phase::kOff || !is_traced_process()) return;
  const Restore keep_errno(errno);
  const char* complaint = dlerror();
  const bool is_about_driver =
      complaint != nullptr && contains(complaint, "libcuda.so") && contains(complaint, "cannot open shared object");
  if (is_about_driver && start_probing()) note_refused_driver(0);
}

}  // namespace gputrace::shim
