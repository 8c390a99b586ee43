// What each of NCCL's complaints about its transport comes down to, and what helps.
#pragma once

#include "analyzers/model/finding.hpp"

namespace gputrace {

struct TransportCause {
  std::string_view name;  // The finding's data.cause.
  Category category;
  Action action;
  std::string_view what;
  std::string_view fix;
  bool is_local = true;       // It lies with the host that reports it.
  bool is_aftermath = false;  // It follows from some other failure.
};

const TransportCause& transport_cause(const Incident& incident);

}  // namespace gputrace
