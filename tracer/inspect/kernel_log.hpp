// Xids and out-of-memory kills in the kernel's log, which many hosts let only root read. Nothing here allocates.
#pragma once

#include <optional>
#include <string_view>

#include "tracer/inspect/small_file.hpp"
#include "tracer/values/host_facts.hpp"

namespace gputrace {

// Parses a message, without its time. Process names are dropped, since the log covers all of the host's users.
std::optional<KernelEvent> parse_kernel_message(std::string_view text);

class KernelLog {
 public:
  KernelLog();

  void skip_to_end() const { lseek(file_.get(), 0, SEEK_END); }
  // The next events, as many as fit. If there are more, it is the latest that are kept.
  std::span<KernelEvent> read(std::span<KernelEvent> events, int64_t since_ns) const;

 private:
  Descriptor file_;
};

}  // namespace gputrace
