#include "analyzers/describe/waits.hpp"

#include <algorithm>

#include "analyzers/knowledge/installed_code.hpp"

namespace gputrace {
namespace {

using Kind = Gathering::Kind;

// The function of the framework that the user's code called, past the decorators around it.
std::string function_called(const Process& process, Site site) {
  std::string name;
  const std::vector<Frame> frames = process.stacks.python(site.python);
  for (const Frame& frame : frames) {
    if (frame.file != frames.front().file && !is_framework(frame.file)) break;
    if (frame.file == frames.front().file && is_framework(frame.file)) name = frame.function;
  }
  return name;
}

std::string awaited(const Gathering& gathering) {
  if (gathering.absent.empty()) return "a rank that left no trace";
  if (gathering.absent_are_certain) return names_of(gathering.absent);
  return fmt::format("{}{}, probably,", gathering.absent.size() > 1 ? "one of " : "", names_of(gathering.absent));
}

std::string purpose(Locator& locator, const Gathering& gathering) {
  const std::string subject = subject_of(gathering);
  if (gathering.communicator == nullptr) return "join " + subject;
  const std::string communicator = communicator_name(locator, *gathering.communicator);
  const Gathering::Party& party = leading_party(gathering);
  switch (gathering.kind) {
    case Kind::kCollective:
      return fmt::format("join {}, collective {} on {}", subject, party.operation->sequence, communicator);
    case Kind::kTransfer:
      return fmt::format("match {} on {}", subject, communicator);
    case Kind::kCreation:
      return party.member->created_ns != 0 ? "split " + communicator : "join " + communicator;
    case Kind::kTeardown:
      return "destroy " + communicator;
    default:
      return fmt::format("join {} on {}", subject, communicator);
  }
}

}  // namespace

Processes processes_of(const std::vector<Waiter>& waiters) {
  Processes processes;
  for (const Waiter& waiter : waiters) processes.push_back(waiter.process);
  return in_rank_order(std::move(processes));
}

int64_t longest_wait(const std::vector<Waiter>& waiters) {
  int64_t longest = 0;
  for (const Waiter& waiter : waiters) longest = std::max(longest, waiter.waited_ns);
  return longest;
}

const Gathering::Party& leading_party(const Gathering& gathering) {
  const Process* first = gathering.waiters.empty() ? nullptr : gathering.waiters.front().process;
  const auto own = std::ranges::find(gathering.parties, first, &Gathering::Party::process);
  return own != gathering.parties.end() ? *own : gathering.parties.front();
}

std::string subject_of(const Gathering& gathering) {
  const Gathering::Party& party = leading_party(gathering);
  switch (gathering.kind) {
    case Kind::kCollective:
      return describe(*party.process, *party.operation);
    case Kind::kTransfer: {
      // Name the peer by its global rank, since its rank in the communicator would mislead next to the other ranks.
      Operation transfer = *party.operation;
      if (const Member* peer = gathering.communicator->member(transfer.root))
        transfer.root = peer->process->rank.value_or(transfer.root);
      return describe(transfer);
    }
    case Kind::kCreation:
      return "the creation of a communicator";
    case Kind::kMeeting:
      return "a call that all ranks must make, such as a window's registration";
    case Kind::kTeardown:
      return "the teardown of a communicator";
    case Kind::kPeerKernel:
      return fmt::format("the kernel {}", describe(*party.process, *party.kernel));
    case Kind::kHost: {
      const std::string function = function_called(*party.process, party.site);
      return function.empty() ? "a wait in Gloo or the store" : function + " (in Gloo or the store)";
    }
    default:
      return "a call of CUDA or NCCL";
  }
}

std::string describe(Locator& locator, const Gathering& gathering) {
  const Gathering::Party& party = leading_party(gathering);
  Processes waiting = processes_of(gathering.waiters);
  if (waiting.empty()) waiting = {party.process};
  std::string_view verb = waiting.size() == 1 ? "has waited" : "have waited";
  if (party.process->ended()) verb = "waited";
  const int64_t waited_ns = longest_wait(gathering.waiters);
  const bool has_place = party.site.is_known() || party.process->provenance.is_traced;
  if (!party.process->provenance.is_traced) verb = "waited";
  return fmt::format("{} {} {}{}for {} to {}", names_of(waiting), verb,
                     waited_ns >= kSecond ? duration(waited_ns) + " " : "",
                     has_place ? fmt::format("at {} ", where(locator, *party.process, party.site)) : "",
                     awaited(gathering), purpose(locator, gathering));
}

}  // namespace gputrace
