#include "shim/nvtx/ranges.hpp"

#include "shim/nvtx/names.hpp"
#include "shim/recording/session.hpp"

namespace gputrace::shim::nvtx {
namespace {

using wire::Kind;

constexpr uint64_t kNested = 0;
constexpr char kNcclDomain[] = "NCCL";

std::atomic<uint64_t> last_range_id;

// A range never starts a trace. Ranges inside a wrapped call are skipped: they are the library's own, and that call's
// event may still grow.
bool wanted() { return recording() && this_thread.level == Level::kJob; }

wire::Id id_of(std::nullptr_t) { return 0; }
wire::Id id_of(const char* text) { return name_id(name_from(text)); }
wire::Id id_of(const wchar_t* text) { return name_id(name_from(text).view()); }
wire::Id id_of(const Attributes* attributes) {
  if (attributes == nullptr || attributes->size < sizeof(Attributes)) return 0;
  if (attributes->message_type == kAscii) return id_of(static_cast<const char*>(attributes->message));
  if (attributes->message_type == kWide) return id_of(static_cast<const wchar_t*>(attributes->message));
  return attributes->message_type == kRegistered ? name_id(registered_name(attributes->message)) : 0;
}

template <class Message>
void record(Kind kind, uint64_t range, Message message) {
  constexpr size_t kSize = sizeof(wire::Event) + sizeof(wire::Span);
  const Restore keep_errno(errno);
  const Restore level(this_thread.level, Level::kShim);
  if (this_thread.id == 0) introduce_thread();
  const wire::Id name = id_of(message);
  char* place = session.writer.reserve(this_thread.calls, wire::kCallRing, kSize);
  if (place == nullptr) return;
  auto* event = new (place) wire::Event{kSize, kind, 0, 0, wire::kNoDevice, 0, this_thread.id, {}, ticks(), 0};
  new (event + 1) wire::Span{range, 0, name};
  this_thread.calls.commit(kSize);
}

template <class Message>
int push(Message message) {
  if (wanted()) record(Kind::kOpenRange, kNested, message);
  return kNoPushPopTracking;
}

int pop() {
  if (wanted()) record(Kind::kCloseRange, kNested, nullptr);
  return kNoPushPopTracking;
}

template <class Message>
uint64_t start(Message message) {
  if (!wanted()) return 0;
  const uint64_t range = last_range_id.fetch_add(1, kRelaxed) + 1;
  record(Kind::kOpenRange, range, message);
  return range;
}

void end(uint64_t range) {
  if (range != 0 && wanted()) record(Kind::kCloseRange, range, nullptr);
}

// Domains stay null, as without a tool: XLA takes any other value to mean an external profiler, and stops annotating
// for its own. Only an NCCL that was linked into another library gets a handle, so that its ranges can be ignored.
const void* create_domain(const char* name) { return name_from(name) == kNcclDomain ? kNcclDomain : nullptr; }

int domain_push(const void* domain, const Attributes* attributes) {
  return domain == nullptr ? push(attributes) : kNoPushPopTracking;
}
int domain_pop(const void* domain) { return domain == nullptr ? pop() : kNoPushPopTracking; }
uint64_t domain_start(const void* domain, const Attributes* attributes) {
  return domain == nullptr ? start(attributes) : 0;
}
void domain_end(const void*, uint64_t range) { end(range); }

const void* register_ascii(const void*, const char* text) { return register_name(name_from(text)); }
const void* register_wide(const void*, const wchar_t* text) { return register_name(name_from(text).view()); }

// A module's function pointers. NVTX turns those that a tool leaves alone into no-ops.
class Slots {
 public:
  Slots(const Callbacks& callbacks, Module module) {
    if (callbacks.get_slots(module, &slots_, &count_) == 0) count_ = 0;
  }
  template <class Callback>
  void set(unsigned slot, Callback* callback) const {
    if (slot < count_ && slots_[slot] != nullptr) *slots_[slot] = reinterpret_cast<Function>(callback);
  }

 private:
  Function** slots_ = nullptr;
  unsigned count_ = 0;
};

}  // namespace

int attach(GetExportTable get_export_table) {
  const auto* callbacks = static_cast<const Callbacks*>(get_export_table(kCallbacksTable));
  if (callbacks == nullptr || callbacks->size < sizeof(Callbacks)) return 0;
  const Slots core(*callbacks, kCore), domains(*callbacks, kDomains);
  core.set(kStartEx, &start<const Attributes*>);
  core.set(kStartA, &start<const char*>);
  core.set(kStartW, &start<const wchar_t*>);
  core.set(kEnd, &end);
  core.set(kPushEx, &push<const Attributes*>);
  core.set(kPushA, &push<const char*>);
  core.set(kPushW, &push<const wchar_t*>);
  core.set(kPop, &pop);
  domains.set(kDomainStartEx, &domain_start);
  domains.set(kDomainEnd, &domain_end);
  domains.set(kDomainPushEx, &domain_push);
  domains.set(kDomainPop, &domain_pop);
  domains.set(kRegisterA, &register_ascii);
  domains.set(kRegisterW, &register_wide);
  domains.set(kCreateDomainA, &create_domain);
  return 1;
}

}  // namespace gputrace::shim::nvtx
