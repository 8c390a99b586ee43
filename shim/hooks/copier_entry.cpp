// The library's entry point, reached only when the loader runs it as a program. No constructor of the shim has run.
#include <sys/syscall.h>
#include <unistd.h>

#include "tracer/arch/arch.hpp"
#include "tracer/copy/copier.hpp"

extern "C" [[gnu::used]] void gputrace_copier_main(const char* const* stack) {
  const bool has_spool_file = reinterpret_cast<size_t>(stack[0]) == 2;
  if (has_spool_file) gputrace::run_copier(stack[2]);
  syscall(SYS_exit_group, has_spool_file ? 0 : 2);
}
