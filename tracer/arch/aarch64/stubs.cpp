// The shim's functions that C++ cannot express. tracer/arch/arch.hpp says what each does.
// `hint 34` is `bti c`, the landing pad of a branch, which also takes jumps through x16.

asm(R"(
  .pushsection .text
  .balign 4
  .globl dlsym
  .type dlsym, %function
dlsym:
  .cfi_startproc
  hint 34
  stp x29, x30, [sp, -32]!
  .cfi_def_cfa_offset 32
  .cfi_offset x29, -32
  .cfi_offset x30, -24
  mov x29, sp
  stp x0, x1, [sp, 16]
  bl gputrace_route_dlsym
  mov x16, x0
  ldp x0, x1, [sp, 16]
  ldp x29, x30, [sp], 32
  .cfi_restore x29
  .cfi_restore x30
  .cfi_def_cfa_offset 0
  br x16
  .cfi_endproc
  .size dlsym, . - dlsym
  .popsection
)");

asm(R"(
  .pushsection .text
  .balign 4
  .globl _start
  .hidden _start
  .type _start, %function
_start:
  .cfi_startproc
  .cfi_undefined x30
  hint 34
  mov x0, sp
  mov x29, 0
  bl gputrace_copier_main
  .cfi_endproc
  .size _start, . - _start
  .popsection
)");

asm(R"(
  .pushsection .text
  .balign 4
  .globl gputrace_switch_stack
  .hidden gputrace_switch_stack
  .type gputrace_switch_stack, %function
gputrace_switch_stack:
  .cfi_startproc
  hint 34
  stp x29, x30, [sp, -16]!
  .cfi_def_cfa_offset 16
  .cfi_offset x29, -16
  .cfi_offset x30, -8
  mov x29, sp
  .cfi_def_cfa_register x29
  mov sp, x2
  blr x1
  mov sp, x29
  ldp x29, x30, [sp], 16
  .cfi_restore x29
  .cfi_restore x30
  .cfi_def_cfa sp, 0
  ret
  .cfi_endproc
  .size gputrace_switch_stack, . - gputrace_switch_stack
  .popsection
)");

// Arguments are in x0 to x7 and q0 to q7, and x8 may point to the place of a large result.
asm(R"(
  .pushsection .text
  .balign 16
  .globl gputrace_tripwires
  .hidden gputrace_tripwires
  .type gputrace_tripwires, %function
gputrace_tripwires:
  .cfi_startproc
  .set tripwire, 0
  .rept 256
  hint 34
  mov w17, tripwire
  b 1f
  nop
  .set tripwire, tripwire + 1
  .endr
1:
  stp x29, x30, [sp, -224]!
  .cfi_def_cfa_offset 224
  .cfi_offset x29, -224
  .cfi_offset x30, -216
  mov x29, sp
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
  str x\number, [sp, 16 + 8 * \number]
  str q\number, [sp, 96 + 16 * \number]
  .endr
  str x8, [sp, 80]
  mov w0, w17
  bl gputrace_trip
  mov x16, x0
  .irp number, 0, 1, 2, 3, 4, 5, 6, 7
  ldr x\number, [sp, 16 + 8 * \number]
  ldr q\number, [sp, 96 + 16 * \number]
  .endr
  ldr x8, [sp, 80]
  ldp x29, x30, [sp], 224
  .cfi_restore x29
  .cfi_restore x30
  .cfi_def_cfa_offset 0
  br x16
  .cfi_endproc
  .size gputrace_tripwires, . - gputrace_tripwires
  .popsection
)");
