// Ray.
#include "analyzers/knowledge/sign.hpp"

namespace gputrace {

std::span<const Sign> ray_signs() {
  using enum Meaning;
  using enum Field;
  static constexpr Sign kSigns[] = {
      // ray.kill(), and the end of the job, make an actor's process exit with status 1.
      {kExitsOneWhenDismissed, kProgram, "default_worker.py"},
      {kExitsOneWhenDismissed, kAnyFrame, "/ray/_private/workers/default_worker.py:"},
      {kPassedOn, kType, "raytaskerror"},
      {kPassedOn, kType, "rayactorerror"},
      {kPassedOn, kType, "actordiederror"},
      {kPassedOn, kType, "workercrashederror"},
      // Between tasks, the worker's main loop is the innermost frame.
      {kAwaitsRequests, kInnermostFrame, "/ray/_private/worker.py:main_loop"},
  };
  return kSigns;
}

}  // namespace gputrace
