#include "shim/python/packages.hpp"

#include "shim/python/objects.hpp"
#include "shim/recording/session.hpp"
#include "tracer/format/names.hpp"

namespace gputrace::shim {
namespace {

constexpr const char* kFrameworks[] = {"torch", "jax", "cupy", "tensorflow"};

struct Packages {
  bool noted[std::size(kFrameworks)];
};
PER_TRACE(Packages, packages);

}  // namespace

void note_packages() {
  for (size_t index = 0; index < std::size(kFrameworks); ++index) {
    if (packages.noted[index]) continue;
    const Reference version = module_variable(kFrameworks[index], "__version__");
    if (!is_a(version, Family::kString)) continue;
    FixedText<96> entry;
    entry << kFrameworks[index] << '=' << python_text<64>(version).view();
    packages.noted[index] = session.writer.try_define(wire::Package{}, entry.view()) != 0;
  }
}

}  // namespace gputrace::shim
