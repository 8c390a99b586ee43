// The shim's functions that C++ cannot express. tracer/arch/arch.hpp says what each does.

asm(R"(
  .pushsection .text
  .globl dlsym
  .type dlsym, @function
dlsym:
  .cfi_startproc
  endbr64
  sub $24, %rsp
  .cfi_adjust_cfa_offset 24
  mov %rdi, (%rsp)
  mov %rsi, 8(%rsp)
  call gputrace_route_dlsym
  mov (%rsp), %rdi
  mov 8(%rsp), %rsi
  add $24, %rsp
  .cfi_adjust_cfa_offset -24
  jmp *%rax
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");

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

asm(R"(
  .pushsection .text
  .globl gputrace_switch_stack
  .hidden gputrace_switch_stack
  .type gputrace_switch_stack, @function
gputrace_switch_stack:
  .cfi_startproc
  endbr64
  push %rbp
  .cfi_adjust_cfa_offset 8
  .cfi_offset rbp, -16
  mov %rsp, %rbp
  .cfi_def_cfa_register rbp
  mov %rdx, %rsp
  call *%rsi
  leave
  .cfi_def_cfa rsp, 8
  ret
  .cfi_endproc
  .size gputrace_switch_stack, . - gputrace_switch_stack
  .popsection
)");

// CUDA's entry points take integers, pointers and floats, so the upper halves of the vector registers need no saving.
asm(R"(
  .pushsection .text
  .balign 16
  .globl gputrace_tripwires
  .hidden gputrace_tripwires
  .type gputrace_tripwires, @function
gputrace_tripwires:
  .cfi_startproc
  .set tripwire, 0
  .rept 256
  endbr64
  mov $tripwire, %r11d
  jmp 1f
  .balign 16
  .set tripwire, tripwire + 1
  .endr
1:
  .irp name, rdi, rsi, rdx, rcx, r8, r9
  push %\name
  .cfi_adjust_cfa_offset 8
  .endr
  sub $136, %rsp
  .cfi_adjust_cfa_offset 136
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
  movups %xmm\number, 16 * \number(%rsp)
  .endr
  mov %r11d, %edi
  call gputrace_trip
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
  movups 16 * \number(%rsp), %xmm\number
  .endr
  add $136, %rsp
  .cfi_adjust_cfa_offset -136
  .irp name, r9, r8, rcx, rdx, rsi, rdi
  pop %\name
  .cfi_adjust_cfa_offset -8
  .endr
  jmp *%rax
  .cfi_endproc
  .size gputrace_tripwires, . - gputrace_tripwires
  .popsection
)");
