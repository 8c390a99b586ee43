// A kernel's fault comes to light at some later call. These find the launches that may have caused it.
#pragma once

#include "analyzers/rule.hpp"

namespace gputrace {

// The launches on the failing call's GPU that had not been seen to finish by then, oldest first.
std::vector<const Event*> suspect_launches(const Process& process, const Event& failed);

// Adds a table of them, one row for each kernel and line, and their facts.
void list_suspects(const Diagnosis& diagnosis, const Process& process, const std::vector<const Event*>& suspects,
                   Finding& finding);

// The driver's own messages from around that time.
void add_driver_log(const Process& process, int64_t time_ns, Finding& finding);

// An exception that the process caught shortly before that time, as a sentence; empty if there is none.
std::string caught_before(const Diagnosis& diagnosis, const Process& process, int64_t after_ns, int64_t before_ns);

}  // namespace gputrace
