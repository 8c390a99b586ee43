#include "shim/nvtx/names.hpp"

#include "shim/recording/session.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim::nvtx {
namespace {

constexpr size_t kLongestName = 200;
constexpr size_t kSlots = 1 << 13;
constexpr uint64_t kShareOfDefinitions = 32;

struct Names {
  WordMap<wire::Id, kSlots> ids;
  std::atomic<uint64_t> bytes;
  std::atomic<uint64_t> count;
};
PER_TRACE(Names, names);

WordMap<const char*, kSlots> registered;
Arena<256 << 10> registered_texts;

// Defines the name unless that would spend more than this many quarters of the budget.
wire::Id id_within(std::string_view name, uint64_t quarters) {
  const uint64_t key = hash_text(name);
  if (const wire::Id known = names.ids.find(key)) return known;
  const uint64_t size = wire::align8(sizeof(wire::Definition) + name.size());
  const uint64_t most_bytes = session.writer.header().definitions.size / kShareOfDefinitions;
  if (names.bytes.load(kRelaxed) + size > most_bytes / 4 * quarters ||
      names.count.load(kRelaxed) >= kSlots / 2 / 4 * quarters)
    return 0;
  names.bytes += size;
  ++names.count;
  const wire::Id id = session.writer.try_define(wire::Text{}, name);
  names.ids.set(key, id);
  return id;
}

Name without_numbers(std::string_view name) {
  const auto is_digit = [&](size_t index) { return index < name.size() && name[index] >= '0' && name[index] <= '9'; };
  Name pattern;
  for (size_t i = 0; i < name.size(); ++i) {
    if (!is_digit(i) || !is_digit(i + 1)) pattern << (is_digit(i) ? '#' : name[i]);
  }
  return pattern;
}

}  // namespace

std::string_view name_from(const char* text) {
  return text == nullptr ? std::string_view() : std::string_view(text, strnlen(text, kLongestName));
}

Name name_from(const wchar_t* text) {
  constexpr uint8_t kLeads[] = {0, 0xc0, 0xe0, 0xf0};
  Name name;
  for (; text != nullptr && *text != 0 && name.size() + 4 <= kLongestName; ++text) {
    const uint32_t point = std::min<uint32_t>(*text, 0x10ffff);
    int more = point < 0x80 ? 0 : point < 0x800 ? 1 : point < 0x10000 ? 2 : 3;
    name << static_cast<char>(kLeads[more] | point >> 6 * more);
    while (more-- > 0) name << static_cast<char>(0x80 | (point >> 6 * more & 0x3f));
  }
  return name;
}

wire::Id name_id(std::string_view name) {
  if (name.empty()) return 0;
  const wire::Id exact = id_within(name, 3);
  return exact != 0 ? exact : id_within(without_numbers(name).view(), 4);
}

const void* register_name(std::string_view name) {
  const uint64_t key = hash_text(name);
  if (const char* known = registered.find(key)) return known;
  char* copy = registered_texts.make<char>(name.size() + 1);
  if (copy == nullptr) return nullptr;
  std::copy(name.begin(), name.end(), copy);
  registered.set(key, copy);
  return copy;
}

std::string_view registered_name(const void* handle) {
  return registered_texts.holds(handle) ? name_from(static_cast<const char*>(handle)) : std::string_view();
}

}  // namespace gputrace::shim::nvtx
