// A library that uses a C++ exception as control flow.
#include <stdexcept>

extern "C" [[gnu::visibility("default")]] int throw_and_catch() {
  try {
    throw std::runtime_error("try the next algorithm");
  } catch (const std::runtime_error&) {
    return 1;
  }
}
