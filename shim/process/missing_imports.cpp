#include "shim/process/missing_imports.hpp"

#include <dlfcn.h>

#include "shim/loader/dynamic_section.hpp"
#include "shim/loader/import_table.hpp"
#include "shim/process/libraries.hpp"
#include "shim/stacks/site.hpp"
#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

struct Progress {
  std::atomic<uint64_t> loads;
  std::atomic<uint32_t> unloads;
  std::atomic<size_t> objects;
} looked;

using Reported = WordMap<uint32_t, 1 << 6>;
PER_TRACE(Reported, reported);

struct Suspect {
  LoadedObject importer;
  const char* name;
  void** slot;
  const ElfW(Sym) * symbol;
};

bool is_gpu_call(std::string_view name) {
  return name.starts_with("cu") || name.starts_with("nccl") || name.starts_with("__cuda");
}

// Errs towards yes: the symbol counts if it is defined by a newly loaded library, or by one that any library links
// against.
bool may_be_in_scope(std::string_view symbol, size_t first_new) {
  bool found = false;
  size_t index = 0;
  for_each_object([&](const LoadedObject& library) {
    const bool is_new = index++ >= first_new;
    if (found || library.start == shim_object().start || !defines(library, symbol)) return;
    found = is_new;
    if (!found) for_each_object([&](const LoadedObject& other) { found |= needs(other, library); });
  });
  return found;
}

void report(const LoadedObject& importer, const char* symbol, bool was_called) {
  if (session.phase == Phase::kOff || reported.increment(hash_text(symbol, was_called)) != 1) return;
  const Restore level(this_thread.level, Level::kShim);
  prepare_unwinder();
  describe_libraries();
  const Note note;
  if (!note) return;
  session.writer.define(wire::MissingImport{{}, ticks(), exact_site(), library_id(importer), was_called}, symbol);
  note.persist();
  FixedText<1300> message;
  message << (*importer.path != '\0' ? importer.path : "the program") << ": undefined symbol: " << symbol
          << ". Without gputrace, the loader would have stopped here; with it, each such call fails";
  complain(message.view());
}

}  // namespace

void look_for_missing_imports() {
  const uint64_t loads = load_count();
  if (session.phase == Phase::kOff || looked.loads.exchange(loads) == loads) return;
  const bool list_has_shifted = looked.unloads.exchange(unload_epoch) != unload_epoch;
  const size_t first_new = list_has_shifted ? 0 : looked.objects.load();
  const LoadedObject& shim = shim_object();
  Suspect suspects[16];
  size_t count = 0, index = 0;
  for_each_object([&](const LoadedObject& object) {
    if (index++ < first_new || object.start == shim.start) return;
    ImportTable(object).for_each([&](const ImportSlot& import) {
      if (count < std::size(suspects) && shim.holds(word(*import.slot)) && is_gpu_call(import.name) &&
          !may_be_in_scope(import.name, first_new))
        suspects[count++] = {object, import.name, import.slot, &import.symbol};
    });
  });
  looked.objects = index;

  for (const Suspect& suspect : std::span(suspects, count)) {
    if (find_symbol(RTLD_NEXT, suspect.name) != nullptr) continue;
    // A weak import is how a library asks whether the function exists.
    if (ELF64_ST_BIND(suspect.symbol->st_info) == STB_WEAK)
      ImportTable(suspect.importer).store({suspect.name, suspect.slot, *suspect.symbol}, nullptr);
    else
      report(suspect.importer, suspect.name, false);
  }
}

void note_missing_call(const void* caller, const char* symbol) {
  const Restore keep_errno(errno);
  if (const auto importer = object_holding(caller)) report(*importer, symbol, true);
}

}  // namespace gputrace::shim
