#include <algorithm>

#include "analyzers/describe/tensors.hpp"
#include "analyzers/rule.hpp"

namespace gputrace {
namespace {

bool passes_through(const std::vector<Frame>& frames, std::string_view file, std::string_view function = "") {
  return std::any_of(frames.begin(), frames.end(), [&](const Frame& frame) {
    return frame.file.ends_with(file) && (function.empty() || frame.function == function);
  });
}

std::vector<int64_t> shape_of(const wire::Value& value) {
  return {value.numbers, value.numbers + std::min<size_t>(value.length, wire::kMaxDimensions)};
}

bool has_size(const wire::Value& value, int64_t size) {
  const std::vector<int64_t> shape = shape_of(value);
  return std::find(shape.begin(), shape.end(), size) != shape.end();
}

// Few tensors are listed, and a module's weights are the same in every replica, so they say least.
Values weights_last(Values tensors) {
  std::stable_partition(tensors.begin(), tensors.end(),
                        [](const wire::Value* tensor) { return !field_text(tensor->name).starts_with("self."); });
  return tensors;
}

struct Split {
  int replicas = 0;
  int64_t rows = 0;  // Of the whole batch.

  int64_t rows_each() const { return replicas > 0 ? rows / replicas + (rows % replicas > 0 ? 1 : 0) : 0; }
};

// From the frames of the thread that split the batch.
Split read_split(const Process& process, const Failure& wrapper) {
  Split split;
  bool outside = false;
  for (const Frame& frame : python_frames(process.trace, wrapper.head.site.python)) {
    for (const wire::Value& value : wrapper.values) {
      if (value.frame != frame.id) continue;
      if (frame.file.ends_with("parallel_apply.py") && field_text(value.name) == "devices")
        split.replicas = value.length;
      if (outside && split.rows == 0 && value.kind == wire::ValueKind::kTensor && value.length > 0 &&
          field_text(value.name).starts_with("args"))
        split.rows = value.numbers[0];
    }
    outside |= frame.file.ends_with("data_parallel.py");
  }
  return split;
}

// Only then does a replica without a recorded exception count as one that succeeded.
bool has_all_failures(const OpenIncident& open) {
  const Trace& trace = open.process.trace;
  const bool reaches_back =
      trace.header.rings[wire::kFailureRing].overwritten_records == 0 ||
      open.incident.time_ns - trace.time_ns(trace.failures.front().head.ticks) >= kSiblingWindowNs;
  return reaches_back && !trace.has(wire::kSkippedExceptions);
}

// What each replica's thread launched at the failing line, or last before it in the same function.
void add_replica_table(const Diagnosis& diagnosis, const OpenIncident& open, const Frame& line, Finding& finding) {
  const auto& [process, incident] = open;
  std::map<int, std::pair<const Event*, int>> by_device;
  std::map<wire::Id, int> lines;
  for (const Event* call : process.trace.calls) {
    if (call->kind != Kind::kLaunch || call->thread == incident.wrapper->head.thread ||
        call->begin > incident.wrapper->head.ticks)
      continue;
    const auto [known, is_new] = lines.emplace(call->site.python, 0);
    if (is_new) {
      for (const Frame& frame : python_frames(process.trace, call->site.python)) {
        if (frame.file == line.file && frame.function == line.function && frame.line <= line.line)
          known->second = frame.line;
      }
    }
    if (known->second != 0) by_device[call->device] = {call, known->second};
  }
  std::map<std::string, std::string> failures;
  std::vector<const Failure*> failed = incident.siblings;
  failed.push_back(incident.exception);
  for (const Failure* failure : failed) {
    std::vector<std::string> shapes;
    const Values tensors = weights_last(user_line(diagnosis, process, *failure).on_line);
    for (const wire::Value* tensor : tensors)
      shapes.push_back(fmt::format("{} {}", field_text(tensor->name), describe(*tensor)));
    if (!tensors.empty()) failures[std::string(field_text(tensors.front()->device))] = join(shapes, ", ", 3);
  }
  const char* ran_it = has_all_failures(open) ? "ran it on its own sizes, without error" : "ran it; outcome unknown";
  finding.table = {{"replica", "at this line", "last launch"}};
  for (const wire::Device& device : process.devices) {
    const auto failure = failures.find(fmt::format("cuda:{}", device.ordinal));
    const auto launch = by_device.find(device.ordinal);
    if (failure == failures.end() && launch == by_device.end()) continue;
    std::string last = "none";
    if (launch != by_device.end()) {
      const wire::Launch& details = launch->second.first->payload<wire::Launch>();
      last = fmt::format("line {}: {} x {} threads", launch->second.second,
                         uint64_t{details.grid_x} * details.grid_y * details.grid_z,
                         uint64_t{details.block_x} * details.block_y * details.block_z);
    }
    finding.table.push_back({gpu_name(process, device.ordinal),
                             failure != failures.end()            ? "failed on " + failure->second
                             : launch->second.second == line.line ? ran_it
                                                                  : "launched nothing",
                             last});
  }
}

void check_replica(Diagnosis& diagnosis, const OpenIncident& open) {
  const auto& [process, incident] = open;
  const UserLine line = user_line(diagnosis, process, *incident.exception);
  const Split split = read_split(process, *incident.wrapper);
  const Values& tensors = line.on_line.empty() ? line.all : line.on_line;
  if (!line.frame || tensors.empty() || split.replicas < 2) return;

  // A mistake that has nothing to do with the split fails alike in all replicas, on sizes unrelated to the batch.
  const auto whole = std::find_if(tensors.begin(), tensors.end(), [&](const wire::Value* tensor) {
    return split.rows > 1 && has_size(*tensor, split.rows);
  });
  const bool message_has_both = uses_name(incident.message(), fmt::format("{}", split.rows)) && split.rows > 1;
  const bool sized_for_whole =
      message_has_both &&
      (whole != tensors.end() || uses_name(incident.message(), fmt::format("{}", split.rows_each())));
  std::set<int32_t> failed_threads{incident.exception->head.thread};
  bool sizes_differ = false;
  for (const Failure* sibling : incident.siblings) {
    failed_threads.insert(sibling->head.thread);
    const Values theirs = tensors_in(*sibling, line.frame->id);
    for (size_t i = 0; i < std::min(theirs.size(), line.all.size()); ++i) {
      const std::vector<int64_t> one = shape_of(*theirs[i]), other = shape_of(*line.all[i]);
      sizes_differ |=
          one.size() > 1 && other.size() > 1 && !std::equal(one.begin() + 1, one.end(), other.begin() + 1, other.end());
    }
  }
  const bool some_succeeded = static_cast<int>(failed_threads.size()) < split.replicas && has_all_failures(open);
  if (!sized_for_whole && !sizes_differ && !some_succeeded) return;

  std::vector<std::string> shapes;
  for (const wire::Value* tensor : weights_last(tensors))
    shapes.push_back(fmt::format("`{}` is {}", field_text(tensor->name), describe(*tensor)));
  Finding finding{.evidence = {describe(*incident.exception)}};
  if (sized_for_whole) {
    finding.summary = fmt::format(
        "each of {} replicas got {} of {} rows, but {} was sized for {}", split.replicas, split.rows_each(), split.rows,
        whole != tensors.end() ? fmt::format("`{}`", field_text((*whole)->name)) : "something here", split.rows);
    finding.evidence.push_back(fmt::format("on {}, {}", field_text(tensors.front()->device), join(shapes, " and ", 3)));
    finding.fix =
        "take the batch size from the input inside forward (x.size(0)), not from a setting; DataParallel splits only "
        "forward's arguments";
  } else {
    finding.summary = fmt::format("the replicas run this line on different sizes: on {}, {}",
                                  field_text(tensors.front()->device), join(shapes, " and ", 3));
    finding.evidence.emplace_back(
        "each replica sees only its own slice of the batch, so a length that is computed from the data differs between "
        "them");
    finding.fix =
        "compute the length once, from the whole batch, and pass it to forward as an argument; or cut every tensor on "
        "this line to the replica's own length";
  }
  add_replica_table(diagnosis, open, *line.frame, finding);
  finding.data = {{"replicas", split.replicas}, {"batch_rows", split.rows}, {"tensors", tensor_facts(tensors)}};
  diagnosis.report(open, finding,
                   parse_integer(slice(field_text(tensors.front()->device), 5)).value_or(wire::kNoDevice));
}

// The replicas all succeeded, but their results do not fit together.
void check_gather(Diagnosis& diagnosis, const OpenIncident& open, const std::vector<Frame>& frames) {
  for (const Frame& frame : frames) {
    const Values outputs = tensors_in(*open.incident.exception, frame.id);
    for (const wire::Value* other : outputs) {
      const std::vector<int64_t> one = shape_of(*outputs.front()), two = shape_of(*other);
      if (one.empty() || two.empty() || field_text(other->device) == field_text(outputs.front()->device) ||
          std::equal(one.begin() + 1, one.end(), two.begin() + 1, two.end()))
        continue;
      return diagnosis.report(
          open, {.summary = fmt::format("the replicas returned different shapes: {} on {} and {} on {}",
                                        describe(*outputs.front()), field_text(outputs.front()->device),
                                        describe(*other), field_text(other->device)),
                 .evidence = {describe(*open.incident.exception),
                              "a length that is computed from the data comes from each replica's own slice"},
                 .fix = "pad the result to a length that is passed in, such as total_length of pad_packed_sequence",
                 .data = {{"tensors", tensor_facts({outputs.front(), other})}}});
    }
  }
}

void check(Diagnosis& diagnosis) {
  for (const OpenIncident& open : diagnosis.open_incidents()) {
    const Incident& incident = open.incident;
    if (incident.exception == nullptr || incident.call != nullptr ||
        !mentions(incident.message(), {"size", "shape", "dimension"}))
      continue;
    const std::vector<Frame> frames = python_frames(open.process.trace, incident.exception->head.site.python);
    if (incident.wrapper != nullptr && passes_through(frames, "parallel_apply.py"))
      check_replica(diagnosis, open);
    else if (passes_through(frames, "data_parallel.py", "gather"))
      check_gather(diagnosis, open, frames);
  }
}

}  // namespace

extern const Rule kReplicaShapeMismatch{
    .name = "replica-shape-mismatch",
    .meaning =
        "DataParallel gives each replica a slice of the batch, and the model fails on shapes that this split caused: "
        "something is sized for the whole batch, or by each slice's own longest row. A mistake that would fail on one "
        "GPU too is not reported under this rule.",
    .example = "A recurrent state is built for batch size 128, and each of two replicas gets 64 rows.",
    .fix = "Take sizes from the inputs inside forward, and pass in lengths that must be common.",
    .data = "replicas, batch_rows, tensors: name, shape, dtype, device",
    .check = check};

}  // namespace gputrace
