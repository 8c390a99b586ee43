// Everything that depends on the processor is in this folder. A port gives each name here a definition of its own.
#pragma once

#include <elf.h>

#include <cstdint>
#include <string_view>

namespace gputrace::arch {

#if defined(__x86_64__)

// The kernel's name for the counter, among its clock sources.
inline constexpr std::string_view kCycleClock = "tsc";
inline uint64_t read_cycles() { return __builtin_ia32_rdtsc(); }

// The version of dlsym in every glibc for this processor.
inline constexpr const char* kOldestGlibc = "GLIBC_2.2.5";
// Where glibc keeps the kernel's id in what a pthread_t points to.
inline constexpr int kThreadIdInHandle = 720;

// Whether a relocation stores the address of an imported function.
constexpr bool is_import_slot(uint64_t type) { return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT; }

// A thread's descriptor starts with its own address.
inline constexpr bool kDescriptorNamesItself = true;

// Where a function keeps its return address, given its caller's stack pointer and its own frame pointer.
inline constexpr bool kNeedsFramePointer = false;
inline constexpr int kFramePointerRegister = 6;
constexpr uint64_t return_slot(uint64_t callers_stack, uint64_t /*frame_pointer*/) { return callers_stack - 8; }
// The address that such a slot holds.
constexpr uint64_t return_address_in(uint64_t word) { return word; }

#elif defined(__aarch64__)

inline constexpr std::string_view kCycleClock = "arch_sys_counter";
inline uint64_t read_cycles() {
  uint64_t count = 0;
  asm volatile("mrs %0, cntvct_el0" : "=r"(count));
  return count;
}

inline constexpr const char* kOldestGlibc = "GLIBC_2.17";
inline constexpr int kThreadIdInHandle = 208;
constexpr bool is_import_slot(uint64_t type) { return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT; }
inline constexpr bool kDescriptorNamesItself = false;

// The return address follows the saved frame pointer. A function without one has no slot that can be found.
inline constexpr bool kNeedsFramePointer = true;
inline constexpr int kFramePointerRegister = 29;
constexpr uint64_t return_slot(uint64_t callers_stack, uint64_t frame_pointer) {
  return frame_pointer < callers_stack ? frame_pointer + 8 : 0;
}
// Pointer authentication keeps a signature in the top bits.
constexpr uint64_t return_address_in(uint64_t word) { return word << 16 >> 16; }

#else
#error "gputrace has not been ported to this processor; see tracer/arch/"
#endif

inline constexpr int kTripwires = 256;
inline constexpr int kTripwireSize = 16;

// Whether machine code goes straight on to a call with RTLD_LAZY as its second argument.
bool goes_on_to_dlopen(std::string_view code);

}  // namespace gputrace::arch

// The stubs, which only the shim links, and the functions of the shim that they call.
extern "C" {
// Calls the function with the stack pointer at `top`, and keeps the frames unwindable.
void gputrace_switch_stack(const void* argument, void (*function)(const void*), void* top);
// The exported dlsym jumps to what this returns, with its arguments as they were.
void* (*gputrace_route_dlsym(void* handle, const char* name))(void*, const char*);
// Each of these jumps to what gputrace_trip returns for its number, with any arguments as they were.
extern const char gputrace_tripwires[gputrace::arch::kTripwires][gputrace::arch::kTripwireSize];
void* gputrace_trip(int number);
// The entry point passes the initial stack: the number of arguments, then the arguments.
void gputrace_copier_main(const char* const* stack);
}
