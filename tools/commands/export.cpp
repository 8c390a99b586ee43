#include "tools/commands/export.hpp"

#include <algorithm>
#include <cstdio>

#include "tools/report/json.hpp"
#include "tools/report/report.hpp"
#include "tools/report/terminal.hpp"
#include "tools/report/timeline.hpp"
#include "tracer/format/agreement.hpp"

namespace gputrace {
namespace {

using wire::Kind;

constexpr uint64_t kLargeForABrowser = 500 << 20;

std::string json_string(std::string_view text) {
  std::string json = json_text(printable(text), -1);
  json.pop_back();
  return json;
}

// The format counts in microseconds. A double would round, and then slices that touch would overlap.
std::string microseconds(int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

// Writes events as they come: a large job's do not fit in memory.
class EventFile {
 public:
  explicit EventFile(const std::string& path) : path_(path), file_(path == "-" ? stdout : fopen(path.c_str(), "wb")) {
    write("{\"traceEvents\":[");
  }
  EventFile(const EventFile&) = delete;
  EventFile& operator=(const EventFile&) = delete;
  ~EventFile() {
    if (file_ != nullptr && file_ != stdout) fclose(file_);
  }

  void add(std::string_view fields) { write(fmt::format("{}\n{{{}}}", std::exchange(separator_, ","), fields)); }
  void finish(const Json& metadata) {
    write("\n],\"displayTimeUnit\":\"ns\",\"metadata\":" + json_text(metadata, -1) + "}\n");
    if (fflush(file_) != 0) fail();
  }
  uint64_t size() const { return size_; }

 private:
  void write(std::string_view text) {
    if (file_ == nullptr || fwrite(text.data(), 1, text.size(), file_) != text.size()) fail();
    size_ += text.size();
  }
  [[noreturn]] void fail() const {
    throw InputError(fmt::format("cannot write {}: {}", path_ == "-" ? "the output" : path_, strerror(errno)));
  }

  std::string path_;
  FILE* file_;
  const char* separator_ = "";
  uint64_t size_ = 0;
};

// Where an arrow touches a slice.
struct Point {
  int64_t time_ns;
  int process;
  int track;
};

// The communicator, the sender and receiver (-1 for a collective), and the sequence number.
using FlowKey = std::tuple<const Communicator*, int, int, uint64_t>;

class Exporter {
 public:
  Exporter(const Report& report, const ExportOptions& options) : report_(report), file_(options.output) {
    origin_ns_ = report.job->last_seen_ns;
    for (const auto& process : report.job->processes) origin_ns_ = std::min(origin_ns_, process->started_ns);
    if (options.last_seconds > 0)
      since_ns_ = report.job->last_seen_ns - static_cast<int64_t>(options.last_seconds * kSecond);
  }

  // Viewers want ids that are unique in the file, which those of several hosts are not; so these are counted.
  void add_process(const Process& process) {
    const Trace trace = source_of(report_.selection, process).read();
    const TraceView view(trace);
    const int number = ++last_id_;
    const std::string title =
        process.rank ? fmt::format("{} ({}, pid {})", gputrace::name_of(process), process.host, process.pid)
                     : fmt::format("process {} ({})", process.pid, process.host);
    add_name("process", number, number, title);
    places_.clear();
    names_.clear();
    std::map<const Event*, Point> calls;
    std::vector<std::pair<const Event*, Point>> runs;
    for (const Track& track : tracks_of(process, trace)) {
      int track_number = 0;
      for (const Slice& slice : track.slices) {
        if (slice.end_ns < since_ns_) continue;
        if (track_number == 0) add_name("thread", number, track_number = ++last_id_, track.name);
        const Point point{std::max<int64_t>(slice.begin_ns - origin_ns_, 0), number, track_number};
        add_slice(view, slice, point);
        if (slice.activity == SliceKind::kCollective) note_collective(process, *slice.call, point);
        if (slice.activity == SliceKind::kKernelRun)
          runs.emplace_back(slice.call, point);
        else if (slice.call != nullptr && !trace.spans.empty())
          calls.emplace(slice.call, point);
      }
    }
    for (const auto& [launch, point] : runs) {
      if (calls.contains(launch)) add_flow("launch", {calls.at(launch), point});
    }
  }

  void finish() {
    for (auto& [key, points] : collectives_) add_flow("collective", std::move(points));
    Json gaps = Json::array();
    for (const Gap& gap : report_.gaps) gaps.push_back(printable(gap.message));
    file_.finish({{"run", printable(report_.selection.run)},
                  {"tool", "gputrace " GPUTRACE_VERSION},
                  {"origin_ns", origin_ns_},
                  {"gaps", gaps}});
  }

  uint64_t slices() const { return slices_; }
  uint64_t size() const { return file_.size(); }

 private:
  void add_name(std::string_view what, int process, int track, std::string_view name) {
    const std::string head = fmt::format(R"("ph":"M","pid":{},"tid":{},"name":"{})", process, track, what);
    file_.add(fmt::format(R"({}_name","args":{{"name":{}}})", head, json_string(name)));
    file_.add(fmt::format(R"({}_sort_index","args":{{"sort_index":{}}})", head, track));
  }

  const std::string& place_of(const Process& process, Site site) {
    const auto [known, is_new] = places_.try_emplace({site.native, site.python});
    if (const auto frame = is_new ? report_.locator.location(process, site) : std::nullopt)
      known->second = ",\"at\":" + json_string(short_location(process, *frame));
    return known->second;
  }

  // Demangling a framework's kernel takes far longer than all else.
  std::string name_of(const TraceView& view, const Slice& slice) {
    const bool is_launch = slice.activity == SliceKind::kLaunch && slice.call->kind == Kind::kLaunch;
    if (slice.span == nullptr && !is_launch) return json_string(slice_name(view, slice));
    const auto [known, is_new] =
        names_.try_emplace({slice.activity, is_launch ? slice.call->payload<wire::Launch>().kernel : slice.span->name});
    if (is_new) known->second = json_string(slice_name(view, slice));
    return known->second;
  }

  void add_slice(const TraceView& view, const Slice& slice, Point point) {
    const bool on_gpu = slice.activity == SliceKind::kKernelRun;
    std::string details = fmt::format(R"("clock":"{}"{})", on_gpu ? "GPU" : "host", place_of(view.process, slice.site));
    if (!on_gpu) details += fmt::format(R"(,"thread":{})", slice.thread);
    if (slice.open) details += R"(,"unfinished":true)";
    if (slice.call != nullptr && !on_gpu) {
      const Event& call = *slice.call;
      details += ",\"api\":" + json_string(view.trace.api_name(call));
      if (call.returned() && call.result != 0) details += ",\"result\":" + json_string(result_name(view.call_of(call)));
      if (call.has(wire::kCaptured)) details += R"(,"captured":true)";
      if (call.kind == Kind::kCollective)
        details += fmt::format(R"(,"sequence":{})", call.payload<wire::Collective>().sequence);
    }
    file_.add(fmt::format(R"("ph":"X","pid":{},"tid":{},"ts":{},"dur":{},"cat":"{}","name":{},"args":{{{}}})",
                          point.process, point.track, microseconds(point.time_ns),
                          microseconds(std::max<int64_t>(slice.end_ns - origin_ns_ - point.time_ns, 0)),
                          slice_kind_name(slice.activity), name_of(view, slice), details));
    ++slices_;
  }

  void note_collective(const Process& process, const Event& call, Point point) {
    const wire::Collective& collective = call.payload<wire::Collective>();
    const auto member = std::find_if(process.members.begin(), process.members.end(),
                                     [&](const Member& known) { return known.id == collective.communicator; });
    if (collective.sequence == 0 || member == process.members.end() || member->communicator == nullptr) return;
    int sender = -1, receiver = -1;
    if (wire::is_transfer(collective.operation)) std::tie(sender, receiver) = std::pair(member->rank, collective.root);
    if (collective.operation == wire::Operation::kReceive) std::swap(sender, receiver);
    collectives_[{member->communicator, sender, receiver, collective.sequence}].push_back(point);
  }

  // From the first to arrive to the last.
  void add_flow(std::string_view name, std::vector<Point> points) {
    if (points.size() < 2) return;
    std::stable_sort(points.begin(), points.end(), [](Point a, Point b) { return a.time_ns < b.time_ns; });
    ++flows_;
    for (size_t i = 0; i < points.size(); ++i) {
      const char phase = i == 0 ? 's' : i + 1 < points.size() ? 't' : 'f';
      file_.add(fmt::format(R"("ph":"{0}","bp":"e","pid":{1},"tid":{2},"ts":{3},"id":{4},"cat":"{5}","name":"{5}")",
                            phase, points[i].process, points[i].track, microseconds(points[i].time_ns), flows_, name));
    }
  }

  const Report& report_;
  EventFile file_;
  int64_t origin_ns_;
  int64_t since_ns_ = INT64_MIN;
  int last_id_ = 0;
  uint64_t slices_ = 0;
  uint64_t flows_ = 0;
  std::map<FlowKey, std::vector<Point>> collectives_;
  // Of the present process, as JSON.
  std::map<std::pair<wire::Id, wire::Id>, std::string> places_;
  std::map<std::pair<SliceKind, wire::Id>, std::string> names_;
};

Processes chosen_processes(const Job& job, const std::vector<int>& ranks) {
  Processes all, chosen;
  for (const auto& process : job.processes) {
    all.push_back(process.get());
    const bool wanted = ranks.empty()
                            ? !process->is_launcher
                            : std::find(ranks.begin(), ranks.end(), process->rank.value_or(-1)) != ranks.end();
    if (wanted) chosen.push_back(process.get());
  }
  for (const int rank : ranks) {
    if (std::ranges::any_of(job.worlds, [&](const World& world) { return world.process_of(rank) != nullptr; }))
      continue;
    const std::vector<int> present = ranks_of(all);
    throw InputError(fmt::format("there is no trace of rank {}; {}", rank,
                                 present.empty() ? "this job has no ranks" : "the ranks here are " + ranges(present)));
  }
  return chosen;
}

void say(const std::string& message) { fprintf(stderr, "gputrace: %s\n", printable(message).c_str()); }

}  // namespace

int export_command(const ExportOptions& options) {
  refuse_to_overwrite_trace(options.output);
  const Report report(ReportOptions{.choice = options.choice});
  const Processes processes = chosen_processes(*report.job, options.ranks);
  Exporter exporter(report, options);
  {
    ProgressLine progress("exporting process", processes.size());
    for (size_t i = 0; i < processes.size(); progress.show(++i)) exporter.add_process(*processes[i]);
  }
  exporter.finish();
  for (const Gap& gap : report.gaps) say(fmt::format("gap[{}]: {}", gap.kind, gap.message));
  if (options.output == "-") return kClean;
  say(fmt::format("wrote {} of {} to {} ({}); open it at https://ui.perfetto.dev", counted(exporter.slices(), "event"),
                  counted(processes.size(), "process", "processes"), options.output, byte_size(exporter.size())));
  if (exporter.size() > kLargeForABrowser) say("a browser may not hold that much; --rank and --last make it smaller");
  return kClean;
}

}  // namespace gputrace
