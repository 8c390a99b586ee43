// What a loaded library's dynamic section says. Reading it involves the loader in no way: opening a library, even one
// that is loaded already, can run its constructors out of turn.
#pragma once

#include "shim/loader/loader.hpp"

namespace gputrace::shim {

const ElfW(Phdr) * segment_of(const LoadedObject& object, uint32_t type);
// Zero if the tag is absent.
uint64_t dynamic_value(const LoadedObject& object, int64_t tag);

// The loader adds the base to these in place, unless the section is read-only.
template <class T>
const T* dynamic_table(const LoadedObject& object, int64_t tag) {
  const uint64_t address = dynamic_value(object, tag);
  return reinterpret_cast<const T*>(address == 0 || object.holds(address) ? address : object.base + address);
}

// Zero if the object does not define the symbol.
uint64_t address_of(const LoadedObject& object, std::string_view symbol);
inline bool defines(const LoadedObject& object, std::string_view symbol) { return address_of(object, symbol) != 0; }
// Whether `object` was linked against `library`.
bool needs(const LoadedObject& object, const LoadedObject& library);

}  // namespace gputrace::shim
