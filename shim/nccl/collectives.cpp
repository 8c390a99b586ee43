#include "shim/nccl/collectives.hpp"

#include "shim/cuda/allocations.hpp"
#include "shim/cuda/streams.hpp"
#include "shim/nccl/captured.hpp"
#include "shim/nccl/site_totals.hpp"
#include "shim/python/exceptions.hpp"
#include "shim/python/model_names.hpp"
#include "tracer/format/agreement.hpp"

namespace gputrace::shim {
namespace {

// The operations of the thread's open group, which ncclGroupSimulateEnd takes back.
struct GroupedOperation {
  Communicator* communicator;
  uint64_t digest_before;
  uint64_t sequence;
  int32_t root;
  Operation operation;
};
struct OpenGroup {
  size_t count;
  GroupedOperation operations[4];
};
[[gnu::tls_model("initial-exec")]] constinit thread_local OpenGroup open_group{};

void take_back(const GroupedOperation& done) {
  wire::Communicator& record = *done.communicator->record;
  if (wire::is_transfer(done.operation)) {
    set_transfer_count(*done.communicator, done.operation, done.root, done.sequence - 1);
    --record.transfers;
  } else {
    record.collectives = done.sequence - 1;
    record.digest = done.digest_before;
  }
}

// NCCL ignores one of the buffers on ranks other than the root.
bool uses_input(Operation operation, bool is_root) {
  return operation != Operation::kReceive &&
         (is_root || (operation != Operation::kBroadcast && operation != Operation::kScatter));
}
bool uses_output(Operation operation, bool is_root) {
  return operation != Operation::kSend &&
         (is_root || (operation != Operation::kReduce && operation != Operation::kGather));
}

bool out_of_reach(const wire::Operand& operand) {
  return operand.kind != Memory::kUnknown && (operand.flags & wire::kReachable) == 0;
}

}  // namespace

void assign_sequence(Communicator& communicator, wire::Collective& operation) {
  if (wire::is_transfer(operation.operation)) {
    operation.sequence = count_transfer(communicator, operation.operation, operation.root);
    if (operation.sequence == 0) session.writer.count_drop(wire::kDropCommunicator);
    ++communicator.record->transfers;
  } else if (operation.count != 0) {  // NCCL discards empty collectives.
    wire::advance(*communicator.record, operation);
  }
}

void Collective::enter(Call& call) {
  communicator = find_communicator(handle);
  const uint64_t stream_handle = call.stream(stream);
  const CUgraph graph = note_capture(call, stream_handle);
  if (this_thread.group_depth > 0) call.flags |= wire::kGrouped;
  wire::Collective record{.operation = operation,
                          .type = static_cast<uint8_t>(type),
                          .reduction = wire::kNoReduction,
                          .root = root,
                          .count = count,
                          .stream = stream_handle};
  if (wire::reduces(operation)) record.reduction = std::min<unsigned>(reduction, wire::kCustomReduction);
  if (communicator != nullptr) {
    if (!communicator->placed) place_communicator(*communicator, handle, call.entry);
    const wire::Communicator& state = *communicator->record;
    record.communicator = communicator->id;
    record.stream_device = device_of_nccl_stream(*communicator, stream_handle);
    if (count != 0 && uses_input(operation, state.rank == root)) record.input = place_pointer(input, state.device);
    if (count != 0 && uses_output(operation, state.rank == root)) record.output = place_pointer(output, state.device);
    digest_before = state.digest;
    if (graph == nullptr) assign_sequence(*communicator, record);
  }
  const wire::Site site = capture_site(call.entry, 0);
  record.in_handler = site.python != 0 && note_exception_in_flight();
  record.module = module_at(site.python);
  call.open_at(site, Kind::kCollective, record);
  call.count_as_work(stream_handle);
  count_at_site(*call.event, record);
  if (graph != nullptr && communicator != nullptr) add_captured(word(graph), *communicator, record);
  const bool foreign_stream =
      communicator != nullptr && record.stream_device >= 0 && record.stream_device != communicator->record->device;
  if (out_of_reach(record.input) || out_of_reach(record.output) || foreign_stream) {
    call.keep(mix(mix(record.communicator, call.event->site.native), call.event->site.python));
  }
}

void Collective::leave(Call& call) const {
  if (communicator == nullptr) return;
  wire::Collective& record = call.payload<wire::Collective>();
  const GroupedOperation done{communicator, digest_before, record.sequence, root, operation};
  if (call.failed()) {
    note_communicator_error(*communicator, call.result);
    // NCCL rejected the call on this rank, so the other ranks still wait for it. Do not count it.
    if (record.sequence != 0 && call.result == nccl_result::kInvalidArgument) {
      take_back(done);
      record.sequence = 0;
    }
    return;
  }
  if (communicator->record->state == CommunicatorState::kCreating)
    communicator->record->state = CommunicatorState::kReady;
  if (this_thread.group_depth == 0 || record.sequence == 0) return;
  // Taking back a communicator's first collective of the group takes back its later ones too.
  const std::span noted(open_group.operations, open_group.count);
  const bool covered = std::any_of(noted.begin(), noted.end(), [&](const GroupedOperation& earlier) {
    return earlier.communicator == communicator && !wire::is_transfer(earlier.operation) &&
           !wire::is_transfer(operation);
  });
  if (!covered && open_group.count < std::size(open_group.operations)) open_group.operations[open_group.count++] = done;
}

void GroupStart::enter(Call& call) {
  call.timed = false;
  if (this_thread.group_depth++ == 0) open_group.count = 0;
  call.open_at({}, Kind::kGroupStart, wire::NoPayload{});
}

void GroupEnd::enter(Call& call) {
  this_thread.group_depth = std::max(this_thread.group_depth - 1, 0);
  if (this_thread.group_depth > 0) call.flags |= wire::kGrouped;
  call.open(Kind::kGroupEnd);
}

void GroupEnd::leave(Call&) const {
  if (this_thread.group_depth > 0) return;
  collect_handles();
  while (discards && open_group.count > 0) take_back(open_group.operations[--open_group.count]);
}

}  // namespace gputrace::shim
