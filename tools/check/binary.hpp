// Lists the device code in a file, from headers alone.
#pragma once

#include "analyzers/check/package.hpp"
#include "tools/check/bytes.hpp"

namespace gputrace {

// Reads ELF libraries, executables and objects, static libraries, fat binaries, cubins and PTX. Gives nothing for a
// file of another kind, and throws InputError for a damaged one.
std::optional<Binary> read_binary(const std::string& path, Bytes& bytes);

}  // namespace gputrace
