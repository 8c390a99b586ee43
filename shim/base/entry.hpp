// The wrapped calls as data, and how a wrapper was entered.
#pragma once

#include <cstdint>
#include <span>

#include "tracer/format/events.hpp"

namespace gputrace::shim {

enum class Library : uint8_t { kRuntime, kDriver, kNccl, kCxx };

// Major versions of the runtime, as bits.
enum Majors : uint8_t { k11 = 1, k12 = 2, k13 = 4, kUpTo12 = 3, kFrom12 = 6, kAllMajors = 7 };

inline constexpr int kBindings = 3;

struct Api {
  const char* symbol;
  const char* base_name;  // What cuGetProcAddress calls it.
  int version;
  Library library;
  uint8_t majors;
  bool per_thread;
  // A program that looks the call up gets bound[i], which forwards to real[i].
  void* bound[kBindings];
  void** real;
};

// A call's number in the trace is its index in its library's list, plus this much for each library before that.
inline constexpr uint16_t kApisPerLibrary = 256;

struct Caller {
  const void* return_address;
  const void* frame;  // Its stack pointer at the call.
};

// A macro, since both are those of the function that it stands in. __builtin_frame_address would cost a frame pointer.
#define GT_CALLER \
  Caller { __builtin_return_address(0), __builtin_dwarf_cfa() }

struct Entry {
  void* real;
  const void* return_address;
  const void* frame;
  uint16_t api;
  bool per_thread;

  Library library() const { return static_cast<Library>(api / kApisPerLibrary); }
  uint64_t stream(uint64_t handle) const {
    if (handle != 0) return handle;
    return per_thread ? wire::kPerThreadStream : wire::kLegacyStream;
  }
};

}  // namespace gputrace::shim
