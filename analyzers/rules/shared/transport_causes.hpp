// The cause and the fix for each of NCCL's transport errors.
#pragma once

#include "analyzers/model/finding.hpp"

namespace gputrace {

struct TransportCause {
  std::string_view name;  // The finding's data.cause.
  Category category;
  Action action;
  std::string_view what;
  std::string_view fix;
  bool is_local = true;       // The cause is on the host that reports the error.
  bool is_aftermath = false;  // The error follows from some other failure.
};

const TransportCause& transport_cause(const Incident& incident);

}  // namespace gputrace
