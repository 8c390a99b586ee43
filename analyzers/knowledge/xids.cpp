#include "analyzers/knowledge/xids.hpp"

namespace gputrace {
namespace {

using enum XidKind;

struct Row {
  int first;
  int last;
  XidMeaning meaning;
};

constexpr std::string_view kEngine = "a fault in one of the GPU's engines";
constexpr std::string_view kFirmware = "the GPU's firmware failed";

// Codes that are not listed are harmless, or newer than this table. NVML's recovery action covers the latter.
constexpr Row kRows[] = {
    {8, 8, {kUnclear, "the GPU stopped processing"}},
    {11, 11, {kApplication, "a bad stream of commands"}},
    {13, 13, {kApplication, "an exception in a kernel"}},
    {25, 25, {kApplication, "a bad stream of commands"}},
    {31, 31, {kApplication, "a memory page fault"}},
    {32, 32, {kApplication, "a bad stream of commands"}},
    {39, 41, {kUnclear, kEngine}},
    {43, 43, {kApplication, "the program's work was stopped"}},
    {46, 46, {kNeedsReset, "the GPU stopped processing"}},
    {48, 48, {kNeedsReset, "a double-bit error in its memory"}},
    {54, 54, {kNeedsReboot, "its power cable is not connected"}},
    {60, 60, {kUnclear, kEngine}},
    {62, 62, {kNeedsReset, kFirmware}},
    {64, 64, {kNeedsReset, "a bad row of its memory could not be replaced"}},
    {68, 68, {kUnclear, kEngine}},
    {69, 69, {kApplication, "an illegal command"}},
    {70, 72, {kUnclear, kEngine}},
    {74, 74, {kNeedsReset, "an NVLink error"}},
    {75, 77, {kUnclear, kEngine}},
    {79, 79, {kNeedsReboot, "it has fallen off the bus"}},
    {80, 80, {kApplication, "corrupted data was sent to the GPU"}},
    {82, 86, {kUnclear, kEngine}},
    {88, 89, {kUnclear, kEngine}},
    {94, 94, {kContained, "an uncorrectable memory error, which was contained"}},
    {95, 95, {kNeedsReset, "an uncorrectable memory error, which was not contained"}},
    {96, 105, {kUnclear, kEngine}},
    {109, 109, {kNeedsReset, "a context switch timed out"}},
    {110, 110, {kNeedsReset, "a security fault"}},
    {119, 119, {kNeedsReset, "its firmware did not answer"}},
    {120, 120, {kNeedsReset, kFirmware}},
    {126, 135, {kUnclear, kEngine}},
    {136, 136, {kNeedsReset, "a link failed to come up"}},
    {139, 139, {kUnclear, kEngine}},
    {140, 140, {kNeedsReset, "a memory error that it could not recover from"}},
    {143, 143, {kNeedsReset, "it failed to start"}},
    {151, 151, {kNeedsReboot, "a key rotation failed"}},
    {155, 156, {kNeedsReset, "it asks to be reset"}},
    {158, 158, {kNeedsReset, "a fatal timeout"}},
};

XidMeaning by_gravity(KernelEvent::Gravity gravity, std::string_view what) {
  if (gravity == KernelEvent::Gravity::kUnstated) return {kUnclear, what};
  return {gravity == KernelEvent::Gravity::kFatal ? kNeedsReset : kHarmless, what};
}

}  // namespace

XidMeaning meaning_of(Recovery recovery) {
  switch (recovery) {
    case Recovery::kResetGpu:
    case Recovery::kDrainAndReset:
      return {kNeedsReset, "the driver asks for it to be reset"};
    case Recovery::kRebootNode:
      return {kNeedsReboot, "the driver asks for the node to be rebooted"};
    case Recovery::kDrainPeers:
      return {kContained, "the driver asks for its peer-to-peer traffic to be stopped"};
    default:
      return {kHarmless, ""};
  }
}

XidMeaning meaning_of(const KernelEvent& event) {
  constexpr int kFirstOfNvlink = 144, kLastOfNvlink = 150, kRecoveryAction = 154;
  if (event.kind == KernelEvent::Kind::kFellOffBus) return {kNeedsReboot, "it has fallen off the bus"};
  if (event.kind == KernelEvent::Kind::kSwitchXid) return by_gravity(event.gravity, "an error of an NVSwitch");
  if (event.kind != KernelEvent::Kind::kXid) return {kHarmless, ""};
  if (event.code >= kFirstOfNvlink && event.code <= kLastOfNvlink) return by_gravity(event.gravity, "an NVLink error");
  if (event.code == kRecoveryAction) return meaning_of(event.recovery);
  for (const Row& row : kRows) {
    if (event.code >= row.first && event.code <= row.last) return row.meaning;
  }
  return {kHarmless, ""};
}

}  // namespace gputrace
