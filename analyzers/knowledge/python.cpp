// Python and its standard library, and words that any program uses.
#include "analyzers/knowledge/sign.hpp"

namespace gputrace {

std::span<const Sign> python_signs() {
  using enum Meaning;
  using enum Field;
  static constexpr Sign kSigns[] = {
      {kInterrupted, kType, "keyboardinterrupt"},
      {kExitRequest, kType, "systemexit"},
      {kEndsIteration, kType, "generatorexit"},
      {kEndsIteration, kType, "stopiteration"},
      {kMissingArgument, kFirstLine, "missing ", " required positional argument"},

      {kTimedOut, kType, "timeout"},
      {kTimedOut, kMessage, "timeout"},
      {kTimedOut, kMessage, "timed out"},
      {kConnectionLost, kMessage, "connection closed"},
      {kConnectionLost, kMessage, "connection reset"},
      {kConnectionLost, kMessage, "broken pipe"},

      {kAboutFile, kFirstLine, "[errno "},
      {kDiskFull, kMessage, "no space left on device"},
      {kDiskFull, kMessage, "disk quota exceeded"},
      {kOutOfSharedMemory, kMessage, "no space left on device", "/dev/shm"},
      {kTooManyFiles, kMessage, "too many open files"},
      // What Python raises when a process at its limit of open files is sent a descriptor.
      {kTooManyFiles, kMessage, "received 0 items of ancdata"},
      {kOutOfHostMemory, kType, "memoryerror"},
      never(kOutOfHostMemory, kType, "outofmemoryerror"),
      {kOutOfHostMemory, kMessage, "std::bad_alloc"},
      {kOutOfHostMemory, kFirstLine, "[errno 12]"},
      {kChildDied, kType, "brokenprocesspool"},

      // Slurm's reason for ending a job.
      {kNodeFailed, kMessage, "due to node failure"},

      {kAboutShapes, kMessage, "size"},
      {kAboutShapes, kMessage, "shape"},
      {kAboutShapes, kMessage, "dimension"},
      {kDoesNotExist, kMessage, "invalid"},
      {kDoesNotExist, kMessage, "out of range"},
      {kDoesNotExist, kMessage, "not available"},
      {kDoesNotExist, kMessage, "does not exist"},
      {kOutOfMemory, kType, "outofmemory"},
      {kAboutPlacement, kFirstLine, "numpy.ndarray"},
      {kHostArray, kMessage, "numpy.ndarray"},

      // Servers, notebooks and prompts sit in these between requests.
      {kAwaitsRequests, kAnyFrame, "/asyncio/base_events.py:_run_once"},
      {kAwaitsRequests, kAnyFrame, "/socketserver.py:serve_forever"},
      {kAwaitsRequests, kAnyFrame, "/socketserver.py:handle_request"},
      {kAwaitsRequests, kInnermostFrame, "/socket.py:accept"},
      {kAwaitsRequests, kAnyFrame, "/grpc/_server.py:wait_for_termination"},
      {kAwaitsRequests, kAnyFrame, "/zmq/sugar/"},
      {kAwaitsRequests, kAnyFrame, "/prompt_toolkit/"},
      {kAwaitsRequests, kAnyFrame, "/_pyrepl/reader.py"},
      {kAwaitsRequests, kAnyFrame, "/code.py:raw_input"},
      {kAwaitsRequests, kAnyFrame, "/cmd.py:cmdloop"},
      // An event loop that is running a task is not waiting for one.
      never(kAwaitsRequests, kAnyFrame, "/asyncio/events.py:_run"),
  };
  return kSigns;
}

}  // namespace gputrace
