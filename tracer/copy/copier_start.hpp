// Starts the copier, which is libgputrace.so run as a program, so that the job does not notice.
//
// A thread would not do: stuck in a file system, it keeps its process from being reaped and its GPU from being freed.
// Nor would a fork, which shares the job's memory until the job has written to all of it again.
#pragma once

#include <string_view>

namespace gputrace {

// `shim` is the path of libgputrace.so, or empty if this code is part of it. Returns an errno.
int start_copier_process(std::string_view shim, const char* spool_file);

// The copier is orphaned, so it is not the job's child unless the job adopts orphans, as the first process of a
// container does.
bool has_adopted_copier();
bool copier_is_only_child();

}  // namespace gputrace
