#include "analyzers/rules/shared/tensors.hpp"

namespace gputrace {

Values tensors_in(const Exception& exception, uint32_t frame) {
  Values tensors;
  for (const Value& value : exception.values) {
    if (value.frame == frame && value.kind == Value::Kind::kTensor) tensors.push_back(&value);
  }
  return tensors;
}

UserLine user_line(const Analysis& analysis, const Process& process, const Exception& exception) {
  UserLine line{analysis.locator.location(process, {0, exception.site.python})};
  if (!line.frame) return line;
  line.source = analysis.locator.source_line(process, *line.frame);
  line.all = tensors_in(exception, line.frame->id);
  const std::string_view code = slice(line.source, 0, line.source.find("  #"));
  for (const Value* tensor : line.all) {
    const std::string_view name = tensor->name;
    // A line that says self.table uses self.table.weight, but not everything else in self.
    const std::string_view variable = slice(name, 0, name.find_first_of(".[", name.starts_with("self.") ? 5 : 0));
    if (line.source.empty() || uses_name(code, variable)) line.on_line.push_back(tensor);
  }
  return line;
}

std::string tensor_sentence(const Value& tensor) {
  const std::string what = tensor.length == 0 ? fmt::format("a scalar of {}", tensor.dtype) : describe(tensor);
  return fmt::format("`{}` is {} on {}", tensor.name, what, tensor.device);
}

std::vector<Facts> tensor_facts(const Values& tensors) {
  std::vector<Facts> facts;
  for (const Value* tensor : tensors) {
    const std::vector<int> shape(tensor->numbers.begin(), tensor->numbers.end());
    facts.push_back({{"name", tensor->name}, {"shape", shape}, {"dtype", tensor->dtype}, {"device", tensor->device}});
  }
  return facts;
}

}  // namespace gputrace
