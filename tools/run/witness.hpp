// A small child of `gputrace run` that reports the signals it receives. A signal does not say who else it was sent to,
// but one that also reaches a witness was not meant for the wrapper alone.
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

  // Waits until the witness has reported every signal that was sent to it before this call.
  void catch_up();
  // The signals that the witness has reported since the last call. Never waits.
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
