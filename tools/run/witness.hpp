// A small child of `gputrace run` that tells it which signals it gets. A signal does not say whom else it was sent to,
// but one that reaches a witness as well was not meant for the wrapper alone.
#pragma once

#include <string>
#include <vector>

#include "tools/run/signal_inbox.hpp"
#include "tools/run/tether.hpp"

namespace gputrace {

class Witness {
 public:
  enum class Place {
    kInGroup,  // It gets what is sent to the wrapper's process group.
    kApart,    // It gets only what is sent to every process, or to all under the wrapper.
  };

  // Forks, so call it before any thread is started. If that fails, the witness is absent and the job still runs.
  Witness(Place place, const std::vector<std::string>& command, Tether& tether);
  Witness(const Witness&) = delete;
  Witness& operator=(const Witness&) = delete;
  ~Witness() { dismiss(); }

  bool is_present() const { return socket_.has_value(); }
  int pid() const { return process_.pid; }
  // It is readable when there is something to take, and -1 if the witness is absent.
  int descriptor() const { return socket_ ? socket_->get() : -1; }

  // Waits until it has told of every signal that was sent to it before this call.
  void catch_up();
  // What it has told of since the last call. Never waits.
  std::vector<Arrival> take();
  void dismiss();

 private:
  void read_messages();

  ProcessId process_{};
  std::optional<Descriptor> socket_;
  int open_questions_ = 0;
  std::vector<Arrival> told_;
};

}  // namespace gputrace
