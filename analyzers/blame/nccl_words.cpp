#include "analyzers/blame/nccl_words.hpp"

#include <algorithm>

namespace gputrace {
namespace {

using enum Meaning;

constexpr unsigned kCuda = 1 << nccl_result::kCudaError, kSystem = 1 << nccl_result::kSystemError,
                   kInternal = 1 << nccl_result::kInternalError, kUsage = 1 << nccl_result::kInvalidUsage,
                   kRemote = 1 << nccl_result::kRemoteError;

struct Complaint {
  Meaning meaning;
  unsigned results;  // The result codes that some NCCL release from 2.18 to 2.32 returns after this warning.
  bool is_of_transport = true;
};

// If a message has several of these meanings, the first row counts.
constexpr Complaint kComplaints[] = {{kTooManyFiles, kSystem | kInternal},
                                     {kSegmentRemoved, kSystem},
                                     {kSegmentNotMade, kSystem | kCuda},
                                     {kSegmentNotAttached, kSystem},
                                     {kRegistrationRefused, kSystem},
                                     {kGpuNotRegistered, kSystem},
                                     {kNoInterface, kSystem | kInternal | kUsage},
                                     {kConnectionRefused, kSystem | kRemote},
                                     {kCannotConnect, kSystem | kRemote},
                                     {kPeerClosed, kSystem | kRemote},
                                     {kRetriesExceeded, kSystem | kRemote},
                                     {kLocalProtection, kSystem | kRemote},
                                     {kFlushed, kSystem | kRemote},
                                     {kBadCompletion, kSystem | kRemote},
                                     {kAdapterEvent, kSystem | kRemote},
                                     {kBadGid, kSystem},
                                     {kRailsApart, kSystem},
                                     {kMixedAdapters, kSystem | kInternal | kUsage},
                                     {kFabricManager, kCuda},
                                     {kImex, kCuda | kSystem},
                                     {kPeerAccessFailed, kCuda | kInternal},
                                     {kMixedVersions, kUsage, false},
                                     {kSizesDiffer, kUsage | kInternal},
                                     {kNcclOutOfGpuMemory, kCuda, false}};

const Exception* recorded_words(const Process& process, const Incident& incident) {
  const auto found = std::ranges::find_if(process.nccl_messages, [&](const Exception& message) {
    // An error that a poll returns is recorded after the call, as is NCCL's message, so compare with the call's end.
    return std::abs(message.time_ns - incident.call->latest_ns()) < 2 * kSecond &&
           message.time_ns > incident.call->begin_ns - kSecond / 100;
  });
  return found != process.nccl_messages.end() ? &*found : nullptr;
}

}  // namespace

void add_nccl_words(const Process& process, Incident& incident) {
  const bool is_nccls_call = incident.call != nullptr && incident.call->is_nccl();
  if (incident.call != nullptr && !is_nccls_call && !incident.call->inside_nccl) return;
  const Exception* words = incident.call != nullptr ? recorded_words(process, incident) : nullptr;
  if (words != nullptr && words->how == Raised::kStaleNcclMessage) return;
  const bool is_recorded = words != nullptr;
  // If NCCL is linked statically, its message is known only as quoted in the framework's exception.
  if (!is_recorded && incident.means(kAboutNccl)) words = incident.failure();
  if (words == nullptr) return;
  const auto* complaint =
      std::ranges::find_if(kComplaints, [&](const Complaint& one) { return words->means(one.meaning); });
  if (complaint == std::end(kComplaints)) {
    if (is_recorded) incident.nccl_said = words;
    return;
  }
  const int32_t result = is_nccls_call ? std::clamp(incident.call->result, 0, 31) : 0;
  if (is_nccls_call && (complaint->results >> result & 1) == 0) return;
  incident.nccl_said = words;
  incident.nccl_cause = complaint->meaning;
}

bool is_of_transport(const Incident& incident) {
  const auto* complaint =
      std::ranges::find_if(kComplaints, [&](const Complaint& one) { return one.meaning == incident.nccl_cause; });
  if (complaint != std::end(kComplaints)) return complaint->is_of_transport;
  return incident.nccl_returned(nccl_result::kSystemError) || incident.nccl_returned(nccl_result::kRemoteError);
}

}  // namespace gputrace
