#include "shim/python/caught_exceptions.hpp"

#include "shim/python/exceptions.hpp"
#include "shim/python/objects.hpp"
#include "shim/recording/definitions.hpp"
#include "shim/recording/steps.hpp"
#include "shim/stacks/python_stack.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr uint32_t kIgnored = UINT32_MAX;
constexpr uint32_t kMostKinds = 512;
// Exceptions caught in installed packages get a lower limit, which leaves room for the user's own handlers.
constexpr uint32_t kMostKindsOfPackages = 256;

struct Caught {
  Cache<1 << 12> handlers;  // By code: its Author plus one.
  Cache<1 << 12> by_way;    // By the hash of a traceback: the id of its total, or kIgnored.
  WordMap<wire::Id, size_t{2} * kMostKinds> by_content;
  uint32_t count;
};
PER_TRACE(Caught, caught);

Author author_of_handler(const PyObject* code) {
  const uint64_t key = mix(word(code), code_epoch.load(kRelaxed));
  if (const uint32_t known = caught.handlers.find(key)) return static_cast<Author>(known - 1);
  const Author author = author_of(code);
  caught.handlers.set(key, static_cast<uint32_t>(author) + 1);
  return author;
}

// These exceptions are routine: they come from optional imports and from closing generators.
bool is_routine(std::string_view type) {
  return type == "GeneratorExit" || type == "ImportError" || type == "ModuleNotFoundError";
}

wire::Id define_total(const PyObject* exception, Author author) {
  if (is_routine(type_name(exception))) return kIgnored;
  const bool has_room = caught.count < (author == Author::kUser ? kMostKinds : kMostKindsOfPackages);
  if (!has_room) return kIgnored;
  const Note note;
  if (!note) return 0;
  const wire::CaughtExceptions total{{}, traceback_id(note, exception), text_id(type_name(exception))};
  if (wire::is_late(total.traceback)) return kIgnored;
  const uint64_t content = mix(total.traceback, total.type);
  if (const wire::Id known = caught.by_content.find(content)) return known;
  ++caught.count;
  const wire::Id id = session.writer.try_define(total, slice(exception_message(exception).view(), 0, 200));
  caught.by_content.set(content, id);
  return id != 0 ? id : kIgnored;
}

}  // namespace

void count_caught_exception(const PyObject* code, const PyObject* exception) {
  if (!recording() || !is_a(exception, Family::kException)) return;
  const Author author = author_of_handler(code);
  if (author == Author::kFramework) return;
  const uint64_t way = hash_of_traceback(exception);
  wire::Id id = caught.by_way.find(way);
  if (id == 0) caught.by_way.set(way, id = define_total(exception, author));
  auto* total = session.writer.find<wire::CaughtExceptions>(id);
  if (total == nullptr) return;
  total->last_ticks = ticks();
  total->last_step = training_steps();
  ++total->count;
}

}  // namespace gputrace::shim
