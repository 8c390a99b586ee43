// A kernel's fault is reported by some later call. These functions find the launches that may have caused it.
#pragma once

#include "analyzers/blame/departure.hpp"
#include "analyzers/rules/rule.hpp"

namespace gputrace {

// The launches on the failing call's GPU that had not been seen to finish by then, oldest first.
std::vector<const Call*> suspect_launches(const Process& process, const Call& failed);

// Adds a table of the suspects, one row for each kernel and line, and their facts.
void list_suspects(const Analysis& analysis, const Process& process, const std::vector<const Call*>& suspects,
                   Finding& finding);

// The driver's own messages from around that time.
void add_driver_log(const Process& process, int64_t time_ns, Finding& finding);

// "just before, rank 1 caught an exception raised at train.py:7: ..."
std::string describe(const Analysis& analysis, const Process& process, const Caught& caught);

}  // namespace gputrace
