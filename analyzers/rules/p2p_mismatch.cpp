#include <algorithm>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/rule.hpp"
#include "tracer/format/agreement.hpp"

namespace gputrace {
namespace {

uint64_t bytes_of(const Operation& operation) { return operation.count * wire::type_size(operation.type); }

void report_pair(Diagnosis& diagnosis, const Member& sender, const Operation& send, const Member& receiver,
                 const Operation& receive) {
  Finding finding{
      .fix = "receive into a buffer of exactly the size and type that is sent; send the shape first if it varies",
      .place = {receiver.process, receive.site}};
  finding.summary =
      fmt::format("{} sends {} x {}, but {} receives {} x {}", names_of(Members{&sender}), send.count,
                  type_name(send.type), names_of(Members{&receiver}), receive.count, type_name(receive.type));
  finding.evidence = {fmt::format("transfer {} between them on {}; the trace cannot say which side is wrong",
                                  send.sequence, communicator_name(diagnosis, *sender.communicator))};
  finding.table = {{"rank", "host", "GPU", "call", "at"}};
  for (const auto& [member, operation] : {std::pair(&sender, &send), std::pair(&receiver, &receive)}) {
    finding.table.push_back(rank_cells({member}));
    finding.table.back().insert(finding.table.back().end(),
                                {describe(*operation), diagnosis.where(*member->process, operation->site)});
    finding.culprits.push_back({member->process, member->record.device});
    diagnosis.account_for(*member->process);
  }
  finding.data = {{"sequence", send.sequence},
                  {"sender", sender.process->rank.value_or(sender.record.rank)},
                  {"receiver", receiver.process->rank.value_or(receiver.record.rank)},
                  {"sent_bytes", bytes_of(send)},
                  {"received_bytes", bytes_of(receive)}};
  claim_waits_on(diagnosis, {sender.process, receiver.process});
  diagnosis.report(finding);
}

// Small sends finish without a receiver, so a job can exit well with one that nobody took.
void report_unreceived(Diagnosis& diagnosis, const Member& sender, const Operation& send, const Member& receiver) {
  diagnosis.report({.summary = fmt::format("{} sent {} x {} that {} never received", names_of(Members{&sender}),
                                           send.count, type_name(send.type), names_of(Members{&receiver})),
                    .evidence = {fmt::format("transfer {} between them on {}; both exited with status 0", send.sequence,
                                             communicator_name(diagnosis, *sender.communicator))},
                    .fix = "give every send a receive on the rank that it names",
                    .data = {{"sequence", send.sequence},
                             {"sender", sender.process->rank.value_or(sender.record.rank)},
                             {"receiver", receiver.process->rank.value_or(receiver.record.rank)},
                             {"sent_bytes", bytes_of(send)},
                             {"received_bytes", Fact::Value()}},
                    .culprits = {{sender.process, sender.record.device}},
                    .place = {sender.process, send.site}});
}

bool check_channel(Diagnosis& diagnosis, const Member& sender, const std::vector<Operation>& sends,
                   const Member& receiver) {
  const auto channel = receiver.transfers.find({wire::Operation::kReceive, sender.record.rank});
  const std::span<const Operation> receives =
      channel != receiver.transfers.end() ? std::span(channel->second) : std::span<const Operation>();
  auto receive = receives.begin();
  for (const Operation& send : sends) {
    while (receive != receives.end() && receive->sequence < send.sequence) ++receive;
    if (receive == receives.end()) {
      const bool certain = sender.process->succeeded() && receiver.process->succeeded() &&
                           !receiver.process->lost_operations &&
                           sender.record.state != wire::CommunicatorState::kAborted &&
                           receiver.record.state != wire::CommunicatorState::kAborted;
      if (certain) report_unreceived(diagnosis, sender, send, receiver);
      return certain;
    }
    if (receive->sequence == send.sequence && bytes_of(*receive) != bytes_of(send))
      return report_pair(diagnosis, sender, send, receiver, *receive), true;
  }
  return false;
}

void check(Diagnosis& diagnosis) {
  int reported = 0;
  for (const Communicator& communicator : diagnosis.job.communicators) {
    for (const Member* sender : communicator.members) {
      for (const auto& [channel, sends] : sender->transfers) {
        const Member* receiver =
            channel.first == wire::Operation::kSend ? communicator.member(channel.second) : nullptr;
        if (receiver == nullptr || reported == 3 || diagnosis.accounted_for.contains(sender->process) ||
            diagnosis.accounted_for.contains(receiver->process))
          continue;
        if (sender->process->trace.header.dropped[wire::kDropCaptured] +
                receiver->process->trace.header.dropped[wire::kDropCaptured] !=
            0)
          continue;
        reported += check_channel(diagnosis, *sender, sends, *receiver) ? 1 : 0;
      }
    }
  }
}

}  // namespace

extern const Rule kP2pMismatch{
    .name = "p2p-mismatch",
    .meaning =
        "A send and the receive that it pairs with differ in size, or a send was never received. They pair in order, "
        "for each direction between two ranks. Both ranks are named, since either may be wrong.",
    .example = "One pipeline stage sends a short last batch, and the next receives into a full-size buffer.",
    .fix = "Make both sides agree on the size and the number of messages.",
    .data = "sequence, sender, receiver, sent_bytes, received_bytes",
    .check = check};

}  // namespace gputrace
