#include "shim/loader/dynamic_section.hpp"

namespace gputrace::shim {
namespace {

std::span<const ElfW(Dyn)> entries_of(const LoadedObject& object) {
  const ElfW(Phdr)* segment = segment_of(object, PT_DYNAMIC);
  if (segment == nullptr) return {};
  const auto* first = reinterpret_cast<const ElfW(Dyn)*>(object.base + segment->p_vaddr);
  const ElfW(Dyn)* end = first;
  while (end->d_tag != DT_NULL) ++end;
  return {first, end};
}

struct GnuHashTable {
  uint32_t bucket_count;
  uint32_t first_symbol;
  uint32_t filter_words;
  uint32_t filter_shift;
};

// The range of symbol table indices in which the symbol would be.
std::pair<uint32_t, uint32_t> candidates(const LoadedObject& object, std::string_view symbol) {
  const auto* table = dynamic_table<GnuHashTable>(object, DT_GNU_HASH);
  if (table == nullptr) {
    const auto* old_table = dynamic_table<uint32_t>(object, DT_HASH);
    return {0, old_table != nullptr ? old_table[1] : 0};
  }
  uint32_t hash = 5381;
  for (const char letter : symbol) hash = hash * 33 + static_cast<uint8_t>(letter);
  const auto* buckets =
      reinterpret_cast<const uint32_t*>(reinterpret_cast<const ElfW(Addr)*>(table + 1) + table->filter_words);
  const uint32_t first = table->bucket_count != 0 ? buckets[hash % table->bucket_count] : 0;
  if (first == 0 || first < table->first_symbol) return {};
  const uint32_t* chains = buckets + table->bucket_count;
  uint32_t last = first;
  while ((chains[last - table->first_symbol] & 1) == 0) ++last;
  return {first, last + 1};
}

}  // namespace

const ElfW(Phdr) * segment_of(const LoadedObject& object, uint32_t type) {
  for (const ElfW(Phdr) & segment : object.segments) {
    if (segment.p_type == type) return &segment;
  }
  return nullptr;
}

uint64_t dynamic_value(const LoadedObject& object, int64_t tag) {
  for (const ElfW(Dyn) & entry : entries_of(object)) {
    if (entry.d_tag == tag) return entry.d_un.d_val;
  }
  return 0;
}

uint64_t address_of(const LoadedObject& object, std::string_view symbol) {
  const auto* symbols = dynamic_table<ElfW(Sym)>(object, DT_SYMTAB);
  const auto* names = dynamic_table<char>(object, DT_STRTAB);
  for (auto [index, end] = candidates(object, symbol); index < end; ++index) {
    if (symbols[index].st_shndx != SHN_UNDEF && symbol == names + symbols[index].st_name)
      return object.base + symbols[index].st_value;
  }
  return 0;
}

bool needs(const LoadedObject& object, const LoadedObject& library) {
  const auto* names = dynamic_table<char>(object, DT_STRTAB);
  const uint64_t soname_offset = dynamic_value(library, DT_SONAME);
  const std::string_view soname = soname_offset != 0 ? dynamic_table<char>(library, DT_STRTAB) + soname_offset : "";
  return std::ranges::any_of(entries_of(object), [&](const ElfW(Dyn) & entry) {
    if (entry.d_tag != DT_NEEDED) return false;
    const std::string_view needed = base_name(names + entry.d_un.d_val);
    return needed == soname || needed == base_name(library.path);
  });
}

}  // namespace gputrace::shim
