// The library's entry point, reached only when the loader runs it as a program. No constructor of the shim has run.
#include <sys/syscall.h>
#include <unistd.h>

#include "tracer/writer/copier.hpp"

// The stack holds the number of arguments, then the arguments.
extern "C" [[gnu::used]] void gputrace_copier_main(const char* const* stack) {
  const bool has_spool_file = reinterpret_cast<size_t>(stack[0]) == 2;
  if (has_spool_file) gputrace::run_copier(stack[2]);
  syscall(SYS_exit_group, has_spool_file ? 0 : 2);
}

#if defined(__x86_64__)
asm(R"(
  .pushsection .text
  .globl _start
  .hidden _start
  .type _start, @function
_start:
  .cfi_startproc
  .cfi_undefined rip
  endbr64
  mov %rsp, %rdi
  and $-16, %rsp
  call gputrace_copier_main
  .cfi_endproc
  .size _start, . - _start
  .popsection
)");
#else
#error "Port the entry point: call gputrace_copier_main with the initial stack pointer."
#endif
