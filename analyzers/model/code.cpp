#include "analyzers/model/code.hpp"

#include "tracer/inspect/device_code.hpp"

namespace gputrace {
namespace {

DeviceCode code_of_module(const Trace& trace, wire::Id id, wire::Id kernel) {
  const auto module = trace.find<wire::Module>(id);
  if (!module) return {kernel};
  return {kernel, std::string(module->path != 0 ? trace.text(module->path) : library_path(trace, module->library)),
          module->items<wire::Code>(), module->is_fat_binary != 0};
}

}  // namespace

const wire::Code* DeviceCode::best_for(int sm) const {
  const wire::Code* best = nullptr;
  const auto merit = [](const wire::Code& code) { return std::pair(code.kind == wire::CodeKind::kCubin, code.sm); };
  for (const wire::Code& code : codes) {
    if (code.kind != wire::CodeKind::kIntermediate && suits(code, sm) &&
        (best == nullptr || merit(code) > merit(*best)))
      best = &code;
  }
  return best;
}

DeviceCode code_of_kernel(const Trace& trace, wire::Id kernel) {
  const auto record = trace.find<wire::Kernel>(kernel);
  return record ? code_of_module(trace, record->module, kernel) : DeviceCode{};
}

DeviceCode code_of_call(const Trace& trace, const Event& call) {
  if (call.kind == Kind::kModuleLoad) return code_of_module(trace, call.payload<wire::ModuleLoad>().module, 0);
  if (call.kind == Kind::kLaunch || call.kind == Kind::kKernelQuery)
    return code_of_kernel(trace, call.payload<wire::Launch>().kernel);
  return {};
}

}  // namespace gputrace
