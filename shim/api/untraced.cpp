#include "shim/api/untraced.hpp"

#include "shim/recording/session.hpp"
#include "tracer/arch/arch.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"

namespace gputrace::shim {
namespace {

struct Tripwire {
  std::atomic<void*> target;
  char name[56];
};

// Not PER_TRACE: a forked child keeps the addresses that were handed out.
constinit Tripwire tripwires[arch::kTripwires]{};

struct Untraced {
  WordMap<uint32_t, 1 << 10> names;
  std::atomic<bool> tripped[arch::kTripwires];
};
PER_TRACE(Untraced, untraced);

// A call that only queries changes nothing that a rule looks at, so it makes no gap.
bool only_asks(std::string_view name) { return contains(name, "Get") || contains(name, "Query"); }

}  // namespace

void note_untraced(const char* name) {
  const Note note;
  if (note && untraced.names.increment(hash_text(name)) == 1) session.writer.define(wire::UntracedCall{}, name);
}

void* behind_tripwire(const char* name, void* real) {
  if (only_asks(name)) return real;
  for (int number = 0; number < arch::kTripwires; ++number) {
    void* taken = nullptr;
    if (tripwires[number].target.compare_exchange_strong(taken, real)) set_field(tripwires[number].name, name);
    if (taken == nullptr || taken == real) return const_cast<char*>(gputrace_tripwires[number]);
  }
  note_untraced(name);
  return real;
}

extern "C" [[gnu::used]] void* gputrace_trip(int number) {
  // Within a call of the runtime's that is recorded, nothing is missed.
  if (this_thread.level < Level::kCuda && !untraced.tripped[number].exchange(true))
    note_untraced(tripwires[number].name);
  return tripwires[number].target;
}

}  // namespace gputrace::shim
