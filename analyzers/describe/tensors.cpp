#include "analyzers/describe/tensors.hpp"

namespace gputrace {

Values tensors_in(const Failure& exception, wire::Id frame) {
  Values tensors;
  for (const wire::Value& value : exception.values) {
    if (value.frame == frame && value.kind == wire::ValueKind::kTensor) tensors.push_back(&value);
  }
  return tensors;
}

UserLine user_line(const Diagnosis& diagnosis, const Process& process, const Failure& exception) {
  UserLine line{diagnosis.locator.location(process, {0, exception.head.site.python})};
  if (!line.frame) return line;
  line.source = diagnosis.locator.source_line(process, *line.frame);
  line.all = tensors_in(exception, line.frame->id);
  const std::string_view code = slice(line.source, 0, line.source.find("  #"));
  for (const wire::Value* tensor : line.all) {
    const std::string_view name = field_text(tensor->name);
    // A line that says self.table uses self.table.weight, but not everything else in self.
    const std::string_view variable = slice(name, 0, name.find_first_of(".[", name.starts_with("self.") ? 5 : 0));
    if (line.source.empty() || uses_name(code, variable)) line.on_line.push_back(tensor);
  }
  return line;
}

std::string tensor_sentence(const wire::Value& tensor) {
  const std::string what =
      tensor.length == 0 ? fmt::format("a scalar of {}", field_text(tensor.dtype)) : describe(tensor);
  return fmt::format("`{}` is {} on {}", field_text(tensor.name), what, field_text(tensor.device));
}

std::vector<Facts> tensor_facts(const Values& tensors) {
  std::vector<Facts> facts;
  for (const wire::Value* tensor : tensors) {
    const std::vector<int> shape(tensor->numbers,
                                 tensor->numbers + std::min<size_t>(tensor->length, wire::kMaxDimensions));
    facts.push_back({{"name", field_text(tensor->name)},
                     {"shape", shape},
                     {"dtype", field_text(tensor->dtype)},
                     {"device", field_text(tensor->device)}});
  }
  return facts;
}

}  // namespace gputrace
