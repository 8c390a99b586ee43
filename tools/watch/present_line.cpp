#include "tools/watch/present_line.hpp"

#include "analyzers/sources/trace_view.hpp"
#include "tools/attach/remote_python.hpp"

namespace gputrace {

std::optional<Frame> present_line(const Process& process, int thread, const SourceLocator& locator) try {
  if (process.state != State::kRunning || !process.provenance.read_on_own_host) return std::nullopt;
  const Target target(process.pid);
  // The trace has the host name that the process saw, and a container has its own.
  wire::Identity identity = target.identity;
  set_field(identity.host, process.host);
  if (pid_space_of(identity) != process.pid_space || target.identity.process_start != process.incarnation)
    return std::nullopt;
  const RemoteMemory memory(target.pid);
  const AddressSpace space(target, memory);
  const RemotePython python(target, space, memory);
  std::map<int, uint64_t> states = python.thread_states();
  for (const int id : {thread, process.pid}) {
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
