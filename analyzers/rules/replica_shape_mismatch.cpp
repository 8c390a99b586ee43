#include <algorithm>

#include "analyzers/rules/rule.hpp"
#include "analyzers/rules/shared/tensors.hpp"

namespace gputrace::rules::replica_shape_mismatch {
namespace {

bool has_size(const Value& value, int64_t size) { return std::ranges::count(value.numbers, size) != 0; }

// Ignores the first dimension, which is the batch and so differs between replicas.
bool differ_beyond_rows(const Value& one, const Value& other) {
  return !one.numbers.empty() && !other.numbers.empty() &&
         !std::equal(one.numbers.begin() + 1, one.numbers.end(), other.numbers.begin() + 1, other.numbers.end());
}

// Only a few tensors are listed, so put a module's weights last: they are the same in every replica.
Values weights_last(Values tensors) {
  std::stable_partition(tensors.begin(), tensors.end(),
                        [](const Value* tensor) { return !tensor->name.starts_with("self."); });
  return tensors;
}

struct Split {
  int replicas = 0;
  int64_t rows = 0;  // Of the whole batch.

  int64_t rows_each() const { return replicas > 0 ? rows / replicas + (rows % replicas > 0 ? 1 : 0) : 0; }
};

// From the frames of the thread that split the batch.
Split read_split(const Process& process, const Exception& wrapper) {
  Split split;
  bool outside = false;
  for (const Frame& frame : process.stacks.python(wrapper.site.python)) {
    for (const Value& value : wrapper.values) {
      if (value.frame != frame.id) continue;
      if (frame.file.ends_with("parallel_apply.py") && value.name == "devices")
        split.replicas = static_cast<int>(value.length);
      if (outside && split.rows == 0 && value.kind == Value::Kind::kTensor && !value.numbers.empty() &&
          value.name.starts_with("args"))
        split.rows = value.numbers[0];
    }
    outside |= frame.file.ends_with("data_parallel.py");
  }
  return split;
}

// Whether no recent exception was lost. Only then has a replica without a recorded exception succeeded.
bool has_all_failures(const Failing& failing) {
  return failing.process.provenance.all_exceptions_since_ns <= failing.incident.time_ns - kSiblingWindowNs;
}

// What each replica's thread launched at the failing line, or last before it in the same function.
void add_replica_table(const Analysis& analysis, const Failing& failing, const Frame& line, Finding& finding) {
  const auto& [process, incident] = failing;
  std::map<int, std::pair<const Call*, int>> by_device;
  std::map<uint32_t, int> lines;
  for (const Call& launch : process.calls) {
    const Call* call = &launch;
    if (call->kind != CallKind::kLaunch || call->thread == incident.wrapper->thread ||
        call->begin_ns > incident.wrapper->time_ns)
      continue;
    const auto [known, is_new] = lines.emplace(call->site.python, 0);
    if (is_new) {
      for (const Frame& frame : process.stacks.python(call->site.python)) {
        if (frame.file == line.file && frame.function == line.function && frame.line <= line.line)
          known->second = frame.line;
      }
    }
    if (known->second != 0) by_device[call->device] = {call, known->second};
  }
  std::map<std::string, std::string> failures;
  std::vector<const Exception*> failed = incident.siblings;
  failed.push_back(incident.exception);
  for (const Exception* failure : failed) {
    std::vector<std::string> shapes;
    const Values tensors = weights_last(user_line(analysis, process, *failure).on_line);
    for (const Value* tensor : tensors) shapes.push_back(fmt::format("{} {}", tensor->name, describe(*tensor)));
    if (!tensors.empty()) failures[std::string(tensors.front()->device)] = join(shapes, ", ", 3);
  }
  const char* ran_it = has_all_failures(failing) ? "ran it on its own sizes, without error" : "ran it; outcome unknown";
  finding.table = {{"replica", "at this line", "last launch"}};
  for (const Device& device : process.devices) {
    const auto failure = failures.find(fmt::format("cuda:{}", device.ordinal));
    const auto launch = by_device.find(device.ordinal);
    if (failure == failures.end() && launch == by_device.end()) continue;
    std::string last = "none";
    if (launch != by_device.end()) {
      const Call::Launch& details = launch->second.first->as<Call::Launch>();
      last = fmt::format("line {}: {} x {} threads", launch->second.second, details.blocks, details.threads);
    }
    finding.table.push_back({gpu_name(process, device.ordinal),
                             failure != failures.end()            ? "failed on " + failure->second
                             : launch->second.second == line.line ? ran_it
                                                                  : "launched nothing",
                             last});
  }
}

void check_replica(const Analysis& analysis, const Failing& failing, Findings& found) {
  const auto& [process, incident] = failing;
  const UserLine line = user_line(analysis, process, *incident.exception);
  const Split split = read_split(process, *incident.wrapper);
  const Values& tensors = line.on_line.empty() ? line.all : line.on_line;
  if (!line.frame || tensors.empty() || split.replicas < 2) return;

  // A mistake that has nothing to do with the split fails alike in all replicas, on sizes unrelated to the batch.
  const auto whole = std::find_if(tensors.begin(), tensors.end(),
                                  [&](const Value* tensor) { return split.rows > 1 && has_size(*tensor, split.rows); });
  const bool message_has_both = uses_name(incident.message(), fmt::format("{}", split.rows)) && split.rows > 1;
  const bool sized_for_whole =
      message_has_both &&
      (whole != tensors.end() || uses_name(incident.message(), fmt::format("{}", split.rows_each())));
  std::set<int32_t> failed_threads{incident.exception->thread};
  bool sizes_differ = false;
  for (const Exception* sibling : incident.siblings) {
    failed_threads.insert(sibling->thread);
    const Values theirs = tensors_in(*sibling, line.frame->id);
    for (size_t i = 0; i < std::min(theirs.size(), line.all.size()); ++i)
      sizes_differ |= theirs[i]->length > 1 && line.all[i]->length > 1 && differ_beyond_rows(*theirs[i], *line.all[i]);
  }
  const bool some_succeeded = static_cast<int>(failed_threads.size()) < split.replicas && has_all_failures(failing);
  if (!sized_for_whole && !sizes_differ && !some_succeeded) return;

  std::vector<std::string> shapes;
  for (const Value* tensor : weights_last(tensors))
    shapes.push_back(fmt::format("`{}` is {}", tensor->name, describe(*tensor)));
  Finding finding{.evidence = {describe(*incident.exception)}};
  if (sized_for_whole) {
    finding.summary = fmt::format(
        "each of {} replicas got {} of {} rows, but {} was sized for {}", split.replicas, split.rows_each(), split.rows,
        whole != tensors.end() ? fmt::format("`{}`", (*whole)->name) : "something here", split.rows);
    finding.evidence.push_back(fmt::format("on {}, {}", tensors.front()->device, join(shapes, " and ", 3)));
    finding.fix =
        "take the batch size from the input inside forward (x.size(0)), not from a setting; DataParallel splits only "
        "forward's arguments";
  } else {
    finding.summary = fmt::format("the replicas run this line on different sizes: on {}, {}", tensors.front()->device,
                                  join(shapes, " and ", 3));
    finding.evidence.emplace_back(
        "each replica sees only its own slice of the batch, so a length that is computed from the data differs between "
        "them");
    finding.fix =
        "compute the length once, from the whole batch, and pass it to forward as an argument; or cut every tensor on "
        "this line to the replica's own length";
  }
  add_replica_table(analysis, failing, *line.frame, finding);
  finding.data = {{"replicas", split.replicas}, {"batch_rows", split.rows}, {"tensors", tensor_facts(tensors)}};
  found.push_back(about(failing, finding, parse_integer(slice(tensors.front()->device, 5)).value_or(kNoDevice)));
}

// The replicas all succeeded, but their results do not fit together.
void check_gather(const Failing& failing, Findings& found) {
  for (const Frame& frame : failing.process.stacks.python(failing.incident.exception->site.python)) {
    const Values outputs = tensors_in(*failing.incident.exception, frame.id);
    for (const Value* other : outputs) {
      if (other->device == outputs.front()->device || !differ_beyond_rows(*outputs.front(), *other)) continue;
      return found.push_back(about(
          failing,
          {.summary = fmt::format("the replicas returned different shapes: {} on {} and {} on {}",
                                  describe(*outputs.front()), outputs.front()->device, describe(*other), other->device),
           .evidence = {describe(*failing.incident.exception),
                        "a length that is computed from the data comes from each replica's own slice"},
           .fix = "pad the result to a length that is passed in, such as total_length of pad_packed_sequence",
           .data = {{"tensors", tensor_facts({outputs.front(), other})}}}));
    }
  }
}

// DataParallel makes a replica for each GPU if forward has keyword arguments, even with too few rows to go round.
void check_empty_replica(const Analysis& analysis, const Failing& failing, Findings& found) {
  const auto& [process, incident] = failing;
  const Split split = read_split(process, *incident.wrapper);
  if (split.rows < 1 || split.replicas < 2 || (split.replicas - 1) * split.rows_each() < split.rows) return;
  Finding finding{.summary = fmt::format("a batch of {} is split over {} replicas, so at least one gets no input",
                                         counted(split.rows, "row"), split.replicas),
                  .evidence = {describe(*incident.exception)},
                  .fix =
                      "leave out the short last batch (drop_last=True), or pass forward's other arguments by position, "
                      "so that DataParallel makes only as many replicas as it has slices",
                  .data = {{"replicas", split.replicas}, {"batch_rows", split.rows}, {"tensors", std::vector<Facts>()}},
                  .place = {&process, incident.wrapper->site}};
  add_traceback(analysis, failing, finding);
  found.push_back(about(failing, finding));
}

Findings check(const Analysis& analysis) {
  Findings found;
  for (const Failing& failing : analysis.own_incidents()) {
    const Incident& incident = failing.incident;
    if (incident.wrapper != nullptr && incident.means(Meaning::kInReplica) && incident.means(Meaning::kMissingArgument))
      check_empty_replica(analysis, failing, found);
    if (incident.exception == nullptr || incident.call != nullptr || !incident.means(Meaning::kAboutShapes)) continue;
    if (incident.wrapper != nullptr && incident.means(Meaning::kInReplica))
      check_replica(analysis, failing, found);
    else if (incident.means(Meaning::kInReplicaGather))
      check_gather(failing, found);
  }
  return found;
}

}  // namespace

extern const Rule kRule{
    .name = "replica-shape-mismatch",
    .meaning =
        "DataParallel gives each replica a slice of the batch, and the model fails on shapes that this split caused: "
        "something is sized for the whole batch, or by each slice's own longest row, or a replica gets no rows. A "
        "mistake that would fail on one "
        "GPU too is not reported under this rule.",
    .example = "A recurrent state is built for batch size 128, and each of two replicas gets 64 rows.",
    .fix = "Take sizes from the inputs inside forward, and pass in lengths that must be common.",
    .data = "replicas, batch_rows, tensors: name, shape, dtype, device",
    .depth = Depth::kMisuse,
    .check = check};

}  // namespace gputrace::rules::replica_shape_mismatch
