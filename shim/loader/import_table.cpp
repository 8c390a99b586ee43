#include "shim/loader/import_table.hpp"

#include <sys/mman.h>

#include "shim/base/containers.hpp"
#include "shim/base/fork_gate.hpp"
#include "shim/base/thread_state.hpp"
#include "shim/loader/dynamic_section.hpp"

namespace gputrace::shim {
namespace {

std::span<const ElfW(Rela)> relocations(const LoadedObject& object, int64_t table, int64_t size) {
  return {dynamic_table<ElfW(Rela)>(object, table), dynamic_value(object, size) / sizeof(ElfW(Rela))};
}

// The path is copied under the loader's lock, because the library may be unloaded at any time.
bool path_of_object(size_t index, PathText& path) {
  std::pair<size_t, PathText*> search(index, &path);
  const auto visit = [](dl_phdr_info* info, size_t, void* data) -> int {
    auto& [left, found] = *static_cast<decltype(search)*>(data);
    if (left-- != 0) return 0;
    *found << info->dlpi_name;
    return 1;
  };
  const NoFork no_fork;
  return dl_iterate_phdr(visit, &search) != 0;
}

}  // namespace

// Opening the handle waits for any load that is in progress.
HeldObject::HeldObject(size_t index) : index_(index) {
  if (PathText path; path_of_object(index, path)) handle_.emplace(path.c_str());
}

std::optional<LoadedObject> HeldObject::object() const {
  if (index_ == 0) return object_number(0);
  const auto* loaded = static_cast<const link_map*>(handle_->get());
  return loaded != nullptr ? object_holding(loaded->l_ld) : std::nullopt;
}

ImportTable::ImportTable(const LoadedObject& object)
    : object_(object),
      symbols_(dynamic_table<ElfW(Sym)>(object, DT_SYMTAB)),
      names_(dynamic_table<char>(object, DT_STRTAB)),
      calls_(relocations(object, DT_JMPREL, DT_PLTRELSZ)),
      addresses_(relocations(object, DT_RELA, DT_RELASZ)) {
  // The first DT_RELACOUNT relocations name no symbol, and a large library has a million of them.
  addresses_ = addresses_.subspan(std::min<size_t>(dynamic_value(object, DT_RELACOUNT), addresses_.size()));
}

void ImportTable::store(const ImportSlot& import, void* target) const {
  const uint64_t page_size = getpagesize(), page = word(import.slot) & -page_size;
  const ElfW(Phdr)* sealed = segment_of(object_, PT_GNU_RELRO);
  const bool read_only = sealed != nullptr && page >= ((object_.base + sealed->p_vaddr) & -page_size) &&
                         page < ((object_.base + sealed->p_vaddr + sealed->p_memsz) & -page_size);
  if (read_only && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE) != 0) return;
  store_release(*import.slot, target);
  if (read_only) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
}

}  // namespace gputrace::shim
