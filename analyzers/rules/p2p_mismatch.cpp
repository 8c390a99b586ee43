#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/absentees.hpp"
#include "analyzers/rules/shared/suspects.hpp"

namespace gputrace::rules::p2p_mismatch {
namespace {

// A rank that gives up the rest of its step after an error goes on with the next step's transfers.
void blame_caught_error(const Analysis& analysis, const std::vector<Side>& ends, Finding& finding) {
  const Departure departure = find_departure(analysis.locator, ends, 0);
  if (departure.ground != Departure::Ground::kCaughtError && departure.ground != Departure::Ground::kEarlierError) {
    // Either side may also have skipped transfers, so that the wrong ones are paired.
    if (departure.ground != Departure::Ground::kNone) finding.confidence = Confidence::kProbable;
    finding.evidence.back() += "; the trace cannot say which side is wrong";
    return;
  }
  const Gathering::Party& odd = ends[departure.sides.front()].front();
  finding.confidence = Confidence::kProbable;
  finding.culprits = {{odd.process, odd.member->device}};
  finding.place = {odd.process, odd.operation->site};
  finding.fix = "after an error that only one rank sees, let all ranks leave the step together, or none";
  if (const Caught caught = caught_between(*odd.process, odd.member->began_ns, odd.operation->called_ns))
    finding.evidence.push_back(describe(analysis, *odd.process, caught));
}

Finding different_sizes(const Analysis& analysis, const Member& sender, const Operation& send, const Member& receiver,
                        const Operation& receive) {
  Finding finding{
      .fix = "receive into a buffer of exactly the size and type that is sent; send the shape first if it varies",
      .place = {receiver.process, receive.site}};
  finding.summary =
      fmt::format("{} sends {} x {}, but {} receives {} x {}", names_of(Members{&sender}), send.count,
                  type_name(send.type), names_of(Members{&receiver}), receive.count, type_name(receive.type));
  finding.evidence = {fmt::format("transfer {} between them on {}", send.sequence,
                                  communicator_name(analysis.locator, *sender.communicator))};
  finding.table = {{"rank", "host", "GPU", "call", "at"}};
  for (const auto& [member, operation] : {std::pair(&sender, &send), std::pair(&receiver, &receive)}) {
    finding.table.push_back(rank_cells({member}));
    finding.table.back().insert(finding.table.back().end(),
                                {describe(*operation), analysis.where(*member->process, operation->site)});
    finding.culprits.push_back({member->process, member->device});
  }
  finding.data = {{"sequence", send.sequence},
                  {"sender", sender.process->rank.value_or(sender.rank)},
                  {"receiver", receiver.process->rank.value_or(receiver.rank)},
                  {"sent_bytes", send.bytes()},
                  {"received_bytes", receive.bytes()}};
  finding.explains.standstills = {sender.process, receiver.process};
  blame_caught_error(analysis, {{{sender.process, &sender, &send}}, {{receiver.process, &receiver, &receive}}},
                     finding);
  return finding;
}

// Small sends finish without a receiver, so a job can exit well with one that nobody took.
Finding never_received(const Analysis& analysis, const Member& sender, const Operation& send, const Member& receiver) {
  return {.summary = fmt::format("{} sent {} x {} that {} never received", names_of(Members{&sender}), send.count,
                                 type_name(send.type), names_of(Members{&receiver})),
          .evidence = {fmt::format("transfer {} between them on {}; both exited with status 0", send.sequence,
                                   communicator_name(analysis.locator, *sender.communicator))},
          .fix = "give every send a receive on the rank that it names",
          .data = {{"sequence", send.sequence},
                   {"sender", sender.process->rank.value_or(sender.rank)},
                   {"receiver", receiver.process->rank.value_or(receiver.rank)},
                   {"sent_bytes", send.bytes()},
                   {"received_bytes", Fact::Value()}},
          .culprits = {{sender.process, sender.device}},
          .place = {sender.process, send.site}};
}

std::optional<Finding> check_channel(const Analysis& analysis, const Member& sender,
                                     const std::vector<Operation>& sends, const Member& receiver) {
  const auto channel = receiver.transfers.find({OperationKind::kReceive, sender.rank});
  const std::span<const Operation> receives =
      channel != receiver.transfers.end() ? std::span(channel->second) : std::span<const Operation>();
  const bool both_left_normally = sender.process->succeeded() && receiver.process->succeeded() &&
                                  sender.state != MemberState::kAborted && receiver.state != MemberState::kAborted;
  auto receive = receives.begin();
  for (const Operation& send : sends) {
    while (receive != receives.end() && receive->sequence < send.sequence) ++receive;
    if (receive == receives.end()) {
      if (!both_left_normally || !receiver.process->provenance.shows_all_operations) break;
      // An early exit cuts a process's threads off at different calls, which is not a mismatch.
      if (std::ranges::count(departed_absentees(analysis), receiver.process) != 0) break;
      return never_received(analysis, sender, send, receiver);
    }
    if (receive->sequence == send.sequence && receive->bytes() != send.bytes())
      return different_sizes(analysis, sender, send, receiver, *receive);
  }
  return std::nullopt;
}

Findings check(const Analysis& analysis) {
  constexpr size_t kMostReported = 3;
  Findings found;
  for (const Communicator& communicator : analysis.job.communicators) {
    for (const Member* sender : communicator.members) {
      for (const auto& [channel, sends] : sender->transfers) {
        const Member* receiver = channel.first == OperationKind::kSend ? communicator.member(channel.second) : nullptr;
        if (receiver == nullptr || found.size() == kMostReported || !sender->process->provenance.counts_operations ||
            !receiver->process->provenance.counts_operations)
          continue;
        if (auto finding = check_channel(analysis, *sender, sends, *receiver)) found.push_back(std::move(*finding));
      }
    }
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "p2p-mismatch",
    .meaning =
        "A send and the receive that it pairs with differ in size, or a send was never received. They pair in order, "
        "for each direction between two ranks. Both ranks are named, since either may be wrong, unless one had just "
        "caught an error.",
    .example = "One pipeline stage sends a short last batch, and the next receives into a full-size buffer.",
    .fix = "Make both sides agree on the size and the number of messages.",
    .data = "sequence, sender, receiver, sent_bytes, received_bytes",
    .depth = Depth::kDisagreement,
    .means_hang = true,
    .reads_logs = true,
    .check = check};

}  // namespace gputrace::rules::p2p_mismatch
