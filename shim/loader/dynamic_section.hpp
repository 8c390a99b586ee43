// Reads a loaded library's dynamic section without calling the loader, because dlopen, even of a library that is
// already loaded, can run its constructors out of order.
#pragma once

#include "shim/loader/loader.hpp"

namespace gputrace::shim {

const ElfW(Phdr) * segment_of(const LoadedObject& object, uint32_t type);
// Zero if the tag is absent.
uint64_t dynamic_value(const LoadedObject& object, int64_t tag);

// The loader relocates these addresses in place, unless the dynamic section is read-only.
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
