#include "tools/watch/present_line.hpp"

#include "tools/attach/remote_python.hpp"

namespace gputrace {

std::optional<Frame> present_line(const Process& process, int thread, const SourceLocator& locator) try {
  const wire::Identity& recorded = process.identity();
  if (process.state != State::kRunning || !process.trace.read_on_own_host) return std::nullopt;
  const Target target(recorded.pid);
  if (target.identity.pid_namespace != recorded.pid_namespace ||
      target.identity.process_start != recorded.process_start)
    return std::nullopt;
  const RemoteMemory memory(target.pid);
  const AddressSpace space(target, memory);
  const RemotePython python(target, space, memory);
  std::map<int, uint64_t> states = python.thread_states();
  for (const int id : {thread, recorded.pid}) {
    if (!states.contains(id)) continue;
    for (const RemotePython::Position& position : python.positions(states[id])) {
      if (auto frame = python.resolve(position); frame && locator.is_users(frame->file)) return frame;
    }
  }
  return std::nullopt;
} catch (const InputError&) {
  return std::nullopt;
}

}  // namespace gputrace
