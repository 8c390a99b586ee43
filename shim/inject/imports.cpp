#include "shim/inject/imports.hpp"

#include <sys/mman.h>

#include "shim/core/fork_gate.hpp"
#include "shim/core/session.hpp"
#include "shim/resolve/loader.hpp"
#include "shim/resolve/lookups.hpp"

namespace gputrace::shim {
namespace {

using Choose = void*(const Api& api, void* present);

bool is_cuda_or_nccl(const LoadedObject& object) {
  const std::string_view name = base_name(object.path);
  return name.starts_with("libcuda.") || name.starts_with("libcudart") || name.starts_with("libnccl");
}

const ElfW(Phdr) * segment_of(const LoadedObject& object, uint32_t type) {
  for (const ElfW(Phdr) & segment : object.segments) {
    if (segment.p_type == type) return &segment;
  }
  return nullptr;
}

uint64_t dynamic_value(const LoadedObject& object, int64_t tag) {
  const ElfW(Phdr)* segment = segment_of(object, PT_DYNAMIC);
  if (segment == nullptr) return 0;
  for (auto* entry = reinterpret_cast<const ElfW(Dyn)*>(object.base + segment->p_vaddr); entry->d_tag != DT_NULL;
       ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

// The loader adds the base to these in place, unless the section is read-only.
template <class T>
const T* dynamic_table(const LoadedObject& object, int64_t tag) {
  const uint64_t address = dynamic_value(object, tag);
  return reinterpret_cast<const T*>(address == 0 || object.holds(address) ? address : object.base + address);
}

// One aligned store, so a thread that is calling through the slot sees either target.
void store(const LoadedObject& object, void** slot, void* target) {
  const uint64_t page_size = getpagesize(), page = word(slot) & -page_size;
  const ElfW(Phdr)* sealed = segment_of(object, PT_GNU_RELRO);
  const bool read_only = sealed != nullptr && page >= ((object.base + sealed->p_vaddr) & -page_size) &&
                         page < ((object.base + sealed->p_vaddr + sealed->p_memsz) & -page_size);
  if (read_only && mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ | PROT_WRITE) != 0) return;
  store_release(*slot, target);
  if (read_only) mprotect(reinterpret_cast<void*>(page), page_size, PROT_READ);
}

void rewrite(const LoadedObject& object, Choose choose) {
  const auto* symbols = dynamic_table<ElfW(Sym)>(object, DT_SYMTAB);
  const auto* names = dynamic_table<char>(object, DT_STRTAB);
  for (const auto& [table, size] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    for (const ElfW(Rela) & entry :
         std::span(dynamic_table<ElfW(Rela)>(object, table), dynamic_value(object, size) / sizeof(ElfW(Rela)))) {
      const auto type = ELF64_R_TYPE(entry.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      const ElfW(Sym)& symbol = symbols[ELF64_R_SYM(entry.r_info)];
      const Api* api = symbol.st_shndx == SHN_UNDEF ? api_named(names + symbol.st_name) : nullptr;
      if (api == nullptr) continue;
      auto** slot = reinterpret_cast<void**>(object.base + entry.r_offset);
      void* present = load_acquire(*slot);
      if (void* target = choose(*api, present); target != present) store(object, slot, target);
    }
  }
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

void rewrite_all(Choose choose) {
  PathText path;
  for (size_t index = 0; path_of_object(index, path); ++index, path.shorten(0)) {
    // The handle waits for a load in progress, and keeps the library from being unloaded.
    const LibraryHandle held(path.c_str());
    const auto* loaded = static_cast<const link_map*>(held.get());
    const auto object = loaded != nullptr ? object_holding(loaded->l_ld) : index == 0 ? object_number(0) : std::nullopt;
    if (object && !is_cuda_or_nccl(*object) && object->start != shim_object().start) rewrite(*object, choose);
  }
}

}  // namespace

void redirect_imports() {
  rewrite_all([](const Api& api, void* present) {
    const auto owner = object_holding(present);
    return owner && is_cuda_or_nccl(*owner) ? bind(api, present) : present;
  });
}

void restore_imports() {
  rewrite_all([](const Api& api, void* present) {
    for (int binding = 0; binding < kBindings; ++binding) {
      if (present == api.bound[binding]) return api.real[binding];
    }
    return present;
  });
}

}  // namespace gputrace::shim
