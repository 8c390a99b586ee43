// Records that are never overwritten: a Definition header, one of these structs, then its tail.
#pragma once

#include <type_traits>

#include "tracer/format/layout.hpp"
#include "tracer/values/gpu_code.hpp"

namespace gputrace::wire {

// Values are part of the format: add at the end.
enum class Type : uint16_t {
  kUnfinished,
  kText,
  kApiNames,
  kCommand,
  kVariable,
  kLibrary,
  kNativeFrame,
  kPythonFrame,
  kModule,
  kKernel,
  kInitialisation,
  kDevice,
  kMaskChange,
  kMemoryState,
  kCommunicator,
  kKeptEvent,
  kChildEvent,
  kUntracedCall,
  kSnapshot,
  kThreadStack,
  kHeldGpu,
  kLateStart,
  kCuptiUse,
  kSighting,
  kLate,
  kMissingImport,
  kPasses,
  kLoop,
  kCollectiveSite,
  kCaughtExceptions,
  kPackage,
  kName,
  kProcessGroup,
  kGraphNode,
  kSourceBlock,
  kHostSample,
  kLink,
  kGpuHealth,
  kKernelEvent,
  kLibraryOrigin,
  kStepTimes,
  kTimeTotal,
  kPulse,
  kPauseSamples,
  kCpuShortage,
  kDeviceMemory,
  kMemoryTotal,
  kGpuClocks,
  kChunkOwners,
  kStreamKind,
  kPadding,  // In a pack, in place of definitions that nothing refers to.
};

struct Definition {
  uint32_t size;        // Exact, with this header; the next starts at a multiple of 8. Written first.
  Type type;            // Written last.
  uint16_t grown_size;  // The size of the struct, if fields have been added to it; otherwise zero.
};

// To let a record grow, add fields at its end, for which zero means unknown, and give the size that it first had.
template <Type kind, size_t first_size = 0>
struct Typed {
  static constexpr Type kType = kind;
  static constexpr size_t kFirstSize = first_size;
};

template <class Record>
inline constexpr size_t kStructSize = std::is_empty_v<Record> ? 0 : sizeof(Record);

template <class Record>
constexpr Definition definition_of(size_t tail_size) {
  return {static_cast<uint32_t>(sizeof(Definition) + kStructSize<Record> + tail_size), Record::kType,
          Record::kFirstSize != 0 ? uint16_t{sizeof(Record)} : uint16_t{0}};
}

// Where the tail begins in a record that any version wrote.
template <class Record>
constexpr size_t stored_struct_size(const Definition& stored) {
  if (stored.grown_size != 0) return stored.grown_size;
  return Record::kFirstSize != 0 ? Record::kFirstSize : kStructSize<Record>;
}

// These records have no fields, only a tail.
struct Text : Typed<Type::kText> {};
struct ApiNames : Typed<Type::kApiNames> {};          // Names, each ended by NUL.
struct Variable : Typed<Type::kVariable> {};          // NAME=value
struct KeptEvent : Typed<Type::kKeptEvent> {};        // A copy of an event.
struct UntracedCall : Typed<Type::kUntracedCall> {};  // The name of an entry point that ran unwrapped.

struct Command : Typed<Type::kCommand> {
  Id executable;
  Id script;  // The Python script or module, but never its arguments.
  Id directory;
  uint32_t python_version;  // 100 * major + minor, or zero.
};

// Tail: the path.
struct Library : Typed<Type::kLibrary> {
  uint64_t base;
  uint32_t fat_binaries;  // How many it has registered.
  uint32_t version;       // Of a CUDA runtime or NCCL that the job called, or zero.
  uint32_t build_id_size;
  uint8_t build_id[20];
};

enum class LoadReason : uint32_t { kUnknown, kPreloaded, kLibraryPath };

// How one of NVIDIA's libraries came into the process.
struct LibraryOrigin : Typed<Type::kLibraryOrigin> {
  Id library;
  Id first_user;  // The earliest library that is linked against it; zero if it was opened by name before any was.
  LoadReason reason;
};

struct NativeFrame : Typed<Type::kNativeFrame> {
  Id caller;
  Id library;
  uint64_t address;  // The return address, less the library's base.
};

struct PythonFrame : Typed<Type::kPythonFrame> {
  Id caller;
  Id file;
  Id function;
  int32_t line;
  Id source;  // The line's text, for code that is in no file.
};

using gputrace::Code;
using gputrace::CodeKind;

// Tail: Codes.
struct Module : Typed<Type::kModule> {
  Id library;  // Holds the image, or else asked for it to be loaded.
  Id path;     // If it was loaded from a file.
  uint32_t is_fat_binary;
};

// Tail: the mangled name.
struct Kernel : Typed<Type::kKernel> {
  Id module;
  uint32_t parameter_bytes;
  int32_t device;  // Where it first ran; -1 if it never did.
};

// A kernel that was captured into a graph. A graph is known by its last one, and lists each kernel and site once.
struct GraphNode : Typed<Type::kGraphNode> {
  Id previous;
  Id kernel;
  Site site;
};

// CUDA's first start, whether or not it succeeded.
struct Initialisation : Typed<Type::kInitialisation> {
  uint64_t ticks;
  Site site;
  int32_t result;
  int32_t device_count;
  int32_t driver_version;  // 1000 * major + 10 * minor; zero without a driver.
  int32_t runtime_version;
  Id mask;  // CUDA_VISIBLE_DEVICES; zero if unset.
  Id order;
  Id driver_release;            // Such as 580.65.06.
  uint32_t inventory_complete;  // NVML answered, so every physical GPU is listed.
};

struct Device : Typed<Type::kDevice> {
  int32_t ordinal;    // -1 if hidden from this process.
  int32_t smi_index;  // -1 if unknown.
  int32_t sm;
  uint8_t pageable_access;
  uint8_t integrated;
  uint8_t partition;  // A MIG instance of the GPU at this PCI address.
  uint8_t reserved;
  uint64_t total_bytes;
  char uuid[48];
  char pci_bus_id[16];
  char name[96];
};

struct MaskChange : Typed<Type::kMaskChange> {
  uint64_t ticks;
  uint64_t next_use_ticks;  // When the process next used a GPU; zero if it has not.
  Site site;
  Id name;
  Id value;                   // Zero if it was unset.
  uint32_t children_started;  // Between the change and that use.
  uint32_t reserved;
};

struct MemoryHolder {
  uint64_t bytes;
  int64_t pid;  // In the driver's PID namespace, which a container's is not.
};

// A physical GPU's memory when an allocation failed. Tail: MemoryHolders.
struct MemoryState : Typed<Type::kMemoryState> {
  uint64_t ticks;
  uint64_t total_bytes;
  uint64_t used_bytes;
  uint64_t own_bytes;  // This process's live allocations there.
  int32_t smi_index;
  int32_t ordinal;
};

enum class Origin : uint8_t { kUniqueId, kInitAll, kSplit, kShrink, kGrow, kUnseen };
enum class CommunicatorState : uint8_t { kCreating, kReady, kFailed, kDestroyed, kAborted, kRevoked };

inline constexpr size_t kCheckpoints = 64;

// Updated in place for as long as the communicator lives. Tail: CommunicatorCounts, except in older traces.
struct Communicator : Typed<Type::kCommunicator> {
  uint64_t identity;  // Equal on all members.
  uint64_t alias;     // A second identity, by which the root of a grown communicator joins old and new members.
  uint64_t ticks;
  uint64_t collectives;
  uint64_t transfers;  // Sends and receives.
  uint64_t digest;
  Site site;
  Id parent;
  int32_t rank;  // This and size are -1 until known.
  int32_t size;
  int32_t key;
  int32_t result;  // The first error.
  int16_t device;
  Origin origin;
  CommunicatorState state;
  uint64_t checkpoints[kCheckpoints];  // The digest after checkpoint_sequence(i) collectives.
};

// Updated in place, like the Communicator that it follows.
struct CommunicatorCounts {
  uint32_t splits;        // Begun on this communicator, also with NCCL_SPLIT_NOCOLOR.
  uint32_t meetings;      // The kMeetMembers calls begun on it.
  uint32_t split_number;  // Which split of its parent made it, from 1; zero if none did.
  uint32_t revoked;       // One after ncclCommRevoke, whatever the state has become since.
};

enum class ChildAction : int32_t {
  kSignalSent,  // The pid is the process's own if it signalled itself or its group.
  kDiedOfSignal,
  kPassedOn,       // `gputrace run` got this signal from outside. Comes with a kSignalSent.
  kEndedForHang,   // `gputrace run` is about to end the job, for --hang-timeout.
  kEndedForStall,  // The same, for --stall-timeout.
};

struct ChildEvent : Typed<Type::kChildEvent> {
  uint64_t ticks;
  int32_t pid;
  ChildAction action;
  int32_t signal;
  uint32_t reserved;
};

enum class CuptiOutcome : uint32_t { kStarted, kAbsent, kHeld, kRefused };

// An attempt to use CUPTI. Tail: what went wrong, in words.
struct CuptiUse : Typed<Type::kCuptiUse> {
  CuptiOutcome outcome;
  uint32_t dropped_runs;  // Updated in place.
};

// A function that a library imports and that only the shim defines. Tail: its name.
struct MissingImport : Typed<Type::kMissingImport> {
  uint64_t ticks;
  Site site;
  Id library;
  uint32_t was_called;  // Otherwise the shim found it when the library was loaded.
};

// Tail: a whole definition, whose id is `late_id`. The shim writes it as the payload of an event, and a reader moves it
// here.
struct Late : Typed<Type::kLate> {
  Id late_id;
  uint32_t reserved;
};

static_assert(sizeof(Definition) == 8 && sizeof(Library) == 40 && sizeof(NativeFrame) == 16 &&
              sizeof(PythonFrame) == 20 && sizeof(Code) == 6 && sizeof(Initialisation) == 48 && sizeof(Device) == 184 &&
              sizeof(MaskChange) == 40 && sizeof(MemoryState) == 40 && sizeof(Communicator) == 592 &&
              sizeof(ChildEvent) == 24 && sizeof(CommunicatorCounts) == 16);

}  // namespace gputrace::wire
