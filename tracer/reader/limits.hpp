// What a reader takes. All lie far above real use, and bound the work that a damaged or hostile file can cause.
#pragma once

#include <cstddef>
#include <cstdint>

namespace gputrace::limits {

inline constexpr int kRanks = 1 << 20;          // In a job or a communicator.
inline constexpr size_t kPhysicalGpus = 1024;   // On one host.
inline constexpr size_t kRecords = 1 << 20;     // Definitions of one process, apart from texts and frames.
inline constexpr size_t kKeptEvents = 1 << 14;  // The shim keeps under 5,000.
inline constexpr size_t kFrames = 512;          // In one stack.
inline constexpr size_t kFrameText = 1024;      // A frame's file, function or line.
inline constexpr size_t kPackedProcesses = 1 << 17;
inline constexpr uint64_t kUnpackedTrace = 256 << 20;
// A whole pack may unpack to kUnpackedTrace plus this many times its size.
inline constexpr uint64_t kPackRatio = 1000;

}  // namespace gputrace::limits
