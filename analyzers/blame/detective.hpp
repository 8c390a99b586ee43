// Pieces one incident together from a process's exceptions and failed calls.
#pragma once

#include "analyzers/model/process.hpp"

namespace gputrace {

// Whether `outer` quotes the message of `inner`, as an exception that wraps another does.
bool quotes(const Exception& outer, const Exception& inner);

class Detective {
 public:
  explicit Detective(const Process& process);

  Incident from_exception(const Exception& outer) const;
  Incident from_throw(const Exception& thrown) const;
  // The first failure that the process never got past. Calls that are not mere probes come first.
  std::optional<Incident> from_calls(bool with_probes) const;
  // A launch failed, and the program went on without looking.
  std::optional<Incident> from_unchecked_call() const;

  // The program told its user that a launch failed, and went on, though that kernel never ran.
  std::optional<Incident> from_printed_error() const;

  // Whether the process continued its work after the exception. Cleaning up does not count.
  bool went_on_after(const Exception& exception) const;

 private:
  bool recovered(size_t index, int64_t before_ns, bool same_thread) const;
  bool has_new_communicator(const Call& failed, int64_t before_ns) const;
  bool read_as_last_error(size_t index) const;
  void attach(Incident& incident, size_t index) const;
  bool shares_line(const Call& call, const Exception& exception) const;
  void link_call(Incident& incident) const;

  const Process& process_;
  const std::vector<Call>& calls_;
  std::vector<size_t> failed_;
};

}  // namespace gputrace
