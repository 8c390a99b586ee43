// What /proc says of a process, and whether a trace's writer is still alive.
#pragma once

#include <optional>

#include "tracer/format/layout.hpp"
#include "tracer/inspect/small_file.hpp"

namespace gputrace {

struct ProcessStatus {
  char name[20];
  char state;
  int parent;
  int group;
  uint64_t start;   // In clock ticks since boot.
  bool is_dying;    // A fatal signal has struck, but the kernel may take seconds to free its memory and GPUs.
  bool is_exiting;  // For any reason. Nothing can be read from it any more.
};

PathText proc_path(int pid, std::string_view entry);
std::optional<ProcessStatus> process_status(int pid);

// Fills host, boot_id and pid_namespace.
void identify_machine(wire::Identity& identity);

enum class Liveness { kAlive, kEnded, kUnknown };

// `file` is the open trace, and `here` comes from identify_machine.
Liveness writer_liveness(int file, const wire::Header& header, const wire::Identity& here);

// False unless the file starts with a header of this version.
bool read_header(int file, wire::Header& header);

}  // namespace gputrace
