#include "analyzers/model/devices.hpp"

#include "tracer/format/text.hpp"

namespace gputrace {

std::string_view Module::owner_name() const { return owner.empty() ? "the module" : base_name(owner); }

const Code* Module::best_for(int sm) const {
  const Code* best = nullptr;
  const auto merit = [](const Code& code) { return std::pair(code.kind == CodeKind::kCubin, code.sm); };
  for (const Code& code : codes) {
    const bool runs = code.kind != CodeKind::kIntermediate && suits(code, sm);
    if (runs && (best == nullptr || merit(code) > merit(*best))) best = &code;
  }
  return best;
}

}  // namespace gputrace
