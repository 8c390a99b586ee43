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

inline constexpr uint64_t kDumpBytes = 256 << 20;
inline constexpr size_t kDumpValues = 1 << 25;
inline constexpr size_t kDumpNesting = 32;
inline constexpr size_t kDumpGroups = 1 << 14;
inline constexpr size_t kLogLine = 64 << 10;    // A longer one is read in pieces.
inline constexpr size_t kLogMessage = 4 << 10;  // The rest of an exception's message is dropped.
inline constexpr size_t kLogVoices = 1 << 16;   // Ranks, tasks and processes that are told apart.
inline constexpr size_t kLogBytesKept = 96 << 20;

}  // namespace gputrace::limits
