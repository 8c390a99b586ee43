#include "shim/nccl/last_error.hpp"

#include "shim/base/rate_limit.hpp"
#include "shim/cuda/machine.hpp"
#include "shim/recording/host_evidence.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

using ErrorText = FixedText<1024>;

PER_TRACE(std::atomic<uint64_t>, harmless_text);

// Returns a copy, since NCCL's threads may be writing the text. ncclGetLastError ignores its argument.
ErrorText last_error(const Entry& entry) {
  const auto ask = reinterpret_cast<decltype(&ncclGetLastError)>(symbol_beside(entry.real, "ncclGetLastError"));
  const char* text = ask != nullptr ? ask(nullptr) : nullptr;
  ErrorText copy;
  if (text != nullptr) copy << std::string_view(text, strnlen(text, 1023));
  return copy;
}

}  // namespace

void note_nccl_failure(const Call& call) {
  static RateLimit limit;
  if (!limit.allows()) return;
  const ErrorText text = last_error(call.entry);
  if (const Note note; note && !text.empty()) {
    const bool is_stale = hash_text(text.view()) == harmless_text;
    note.write_failure({.kind = is_stale ? wire::FailureKind::kStaleNcclMessage : wire::FailureKind::kNcclMessage}, {},
                       {}, text.view());
  }
  if (call.result == nccl_result::kInvalidArgument) return;
  note_first_links(Note());
  examine_machine();
}

void disregard_last_error(const Entry& entry) { harmless_text = hash_text(last_error(entry).view()); }

}  // namespace gputrace::shim
