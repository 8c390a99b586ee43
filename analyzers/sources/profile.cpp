#include "analyzers/sources/profile.hpp"

#include <algorithm>

#include "analyzers/sources/trace_view.hpp"
#include "tracer/format/profile.hpp"

namespace gputrace {
namespace {

// Numbers of a damaged trace must not overflow in later sums.
constexpr uint64_t kMostSteps = uint64_t{1} << 40, kMostBytes = uint64_t{1} << 48;
constexpr double kLongestNs = 1e17;

uint64_t sane_bytes(uint64_t bytes) { return std::min(bytes, kMostBytes); }

class TimeReader {
 public:
  TimeReader(const Trace& trace, const Defined<wire::StepTimes>& record) : trace_(trace), record_(record) {}

  TimeProfile read(size_t most_sites) const {
    const std::vector<wire::StepSpan> spans = record_.items<wire::StepSpan>();
    const size_t capacity = record_.capacity;
    if (capacity == 0 || spans.size() < 2 * capacity || record_.basis > StepBasis::kOptimizer ||
        record_.open_step > kMostSteps || record_.first_step > record_.open_step)
      return {};
    TimeProfile profile{record_.basis, record_.first_step + kWarmUpSteps, record_.open_step};
    for (size_t index = 0; index < std::min<size_t>(record_.whole_count, capacity); ++index)
      append(spans[capacity + index], profile.whole);
    std::vector<uint64_t> ends;
    for (size_t age = std::min<uint64_t>(record_.recent_count, capacity); age > 0; --age) {
      const wire::StepSpan& span = spans[(record_.recent_count - age) % capacity];
      if (append(span, profile.recent)) ends.push_back(span.ended);
    }
    add_kernel_times(ends, profile.recent);
    if (record_.measured_steps == 0 || profile.recent.empty() || profile.whole.empty()) return {};
    profile.measured_steps = std::min(record_.measured_steps, kMostSteps);
    for (size_t use = 0; use < kTimeUses; ++use)
      profile.mean.ns[use] =
          static_cast<float>(ns(record_.measured[use]) / static_cast<double>(profile.measured_steps));
    profile.outlasting_work_ns = ns(record_.outlasting_work);
    profile.slowest = span_of(record_.slowest);
    read_sites(most_sites, profile);
    for (const auto& shortage : trace_.all<wire::CpuShortage>()) {
      const auto share = [&](int64_t part) {
        return std::clamp(static_cast<double>(part) / std::max(static_cast<double>(shortage.watched_ns), 1e9), 0.0,
                          1.0);
      };
      profile.queued_share = share(shortage.queued_ns);
      profile.throttled_share = share(shortage.throttled_ns);
    }
    return profile;
  }

 private:
  template <class Number>
  double ns(Number ticks) const {
    const double time = static_cast<double>(ticks) * trace_.header.clock.ns_per_tick;
    return time > 0 ? std::min(time, kLongestNs) : 0;
  }

  StepSpan span_of(const wire::StepSpan& stored) const {
    StepSpan span{std::min(stored.first_step, kMostSteps), std::max(stored.steps, 1U), stored.longest};
    for (size_t use = 0; use < kTimeUses; ++use)
      span.each.ns[use] = static_cast<float>(ns(stored.ticks[use]) / span.steps);
    return span;
  }

  // A live trace may have been read in the middle of a change.
  bool append(const wire::StepSpan& stored, std::vector<StepSpan>& spans) const {
    const bool follows = spans.empty() || stored.first_step >= spans.back().first_step + spans.back().steps;
    if (!follows || stored.steps == 0 || stored.first_step >= record_.open_step) return false;
    spans.push_back(span_of(stored));
    return true;
  }

  // A kernel belongs to the step that launched it. The first step with any may have lost some, and the last not yet
  // have them all.
  void add_kernel_times(const std::vector<uint64_t>& ends, std::vector<StepSpan>& steps) const {
    std::map<size_t, double> sums;
    for (const Span& run : trace_.spans) {
      if (run.kind != wire::Kind::kKernelRun || run.end < run.begin || contains(trace_.text(run.name), "nccl"))
        continue;
      const auto step = std::ranges::upper_bound(ends, run.launched != 0 ? run.launched : run.begin);
      sums[step - ends.begin()] += ns(run.end - run.begin);
    }
    for (const auto& [index, sum] : sums) {
      if (index != sums.begin()->first && index != sums.rbegin()->first)
        steps[index].kernel_ns = static_cast<float>(sum / steps[index].steps);
    }
  }

  void read_sites(size_t most_sites, TimeProfile& profile) const {
    for (Defined<wire::TimeTotal>& total : trace_.all<wire::TimeTotal>()) {
      if (total.era != record_.era || total.use > TimeUse::kNccl) continue;
      if (total.open_step < record_.open_step) wire::close_open_step(total, trace_.header.clock.ns_per_tick);
      if (is_wait(total.use)) profile.open_wait_ns += ns(total.open.ticks);
      if (total.closed.calls == 0) continue;
      TimeAtSite site{total.id, total.use, site_of(total.site), site_of(total.before), ns(total.closed.ticks)};
      site.idle_ns = std::min(ns(total.closed.idle), site.ns);
      site.outlasting_ns = std::min(ns(total.outlasting), site.ns - site.idle_ns);
      site.calls = total.closed.calls;
      site.last_step = total.open_step;
      site.most_ns = ns(total.most);
      site.most_step = total.most_step;
      for (size_t index = 0; index < kDurationClasses; ++index)
        site.classes[index] = {total.class_steps[index], static_cast<float>(ns(total.class_ticks[index]))};
      profile.sites.push_back(std::move(site));
    }
    std::ranges::stable_sort(profile.sites, std::greater(), &TimeAtSite::ns);
    profile.sites.resize(std::min(profile.sites.size(), most_sites));
    profile.sites.shrink_to_fit();
    for (const auto& samples : trace_.all<wire::PauseSamples>()) {
      const auto site = std::ranges::find(profile.sites, samples.total, &TimeAtSite::id);
      if (site != profile.sites.end() && samples.count != 0)
        site->samples.push_back(
            {{0, samples.stack}, static_cast<uint32_t>(std::min<uint64_t>(samples.count, 1 << 30))});
    }
  }

  const Trace& trace_;
  const Defined<wire::StepTimes>& record_;
};

// The writer adds spans only when something changes, so the level since the last one is added here.
void read_spans(const wire::DeviceMemory& record, const wire::StepTimes& steps, MemoryProfile& memory) {
  const bool is_present = record.era == steps.era;
  const uint64_t stored_steps = is_present ? std::clamp<uint64_t>(record.span_steps, 1, kMostSteps) : 1;
  const uint64_t stored_count = is_present ? std::min<uint64_t>(record.span_count, wire::kMemorySpans) : 0;
  // The clock opens a step only once a millisecond, so it may be behind.
  const uint64_t last_step =
      std::max(std::min(steps.open_step, kMostSteps), (std::max<uint64_t>(stored_count, 1) - 1) * stored_steps);
  memory.peak_step = is_present ? record.peak_step : 0;
  for (memory.span_steps = stored_steps; last_step / memory.span_steps >= wire::kMemorySpans;) memory.span_steps *= 2;
  memory.spans.assign(last_step / memory.span_steps + 1, {0, memory.bytes});
  const uint64_t joined = memory.span_steps / stored_steps;
  for (uint64_t index = 0; index < stored_count && index / joined < memory.spans.size(); ++index) {
    MemoryProfile::Span& span = memory.spans[index / joined];
    span = {std::max(span.most, sane_bytes(record.spans[index].most)), sane_bytes(record.spans[index].last)};
  }
  for (MemoryProfile::Span& span : memory.spans) span.most = std::max(span.most, span.last);
}

std::map<int, MemoryProfile> memory_from_totals(const Trace& trace, const wire::StepTimes* steps) {
  std::map<int, MemoryProfile> devices;
  const auto totals = trace.all<wire::MemoryTotal>();
  for (const auto& record : trace.all<wire::DeviceMemory>()) {
    if (record.device < 0 || record.device >= kMostDevices || devices.contains(record.device)) continue;
    MemoryProfile& memory = devices[record.device];
    memory = {record.device, sane_bytes(record.bytes), sane_bytes(std::max(record.peak, record.bytes))};
    if (steps != nullptr) read_spans(record, *steps, memory);
    for (const auto& total : totals) {
      if (total.device != record.device) continue;
      const bool has_changed_since_warm_up = steps != nullptr && total.settled_era == steps->era;
      memory.sites.push_back({site_of(total.site), sane_bytes(total.bytes), total.blocks,
                              sane_bytes(total.peak_count == record.peak_count ? total.at_peak : total.bytes),
                              sane_bytes(has_changed_since_warm_up ? total.settled : total.bytes)});
    }
  }
  return devices;
}

// An older trace has only what is live.
std::map<int, MemoryProfile> memory_from_allocations(const Process& process) {
  std::map<std::tuple<int, uint32_t, uint32_t>, MemoryAtSite> sites;
  for (const Allocation& block : process.allocations) {
    if (!is_owned_device_memory(block.kind) || block.device < 0 || block.device >= kMostDevices) continue;
    MemoryAtSite& site = sites[{block.device, block.site.native, block.site.python}];
    const uint64_t bytes = sane_bytes(site.bytes + sane_bytes(block.size));
    site = {block.site, bytes, site.blocks + 1, bytes, bytes};
  }
  std::map<int, MemoryProfile> devices;
  for (const auto& [key, site] : sites) {
    MemoryProfile& memory = devices[std::get<0>(key)];
    memory.ordinal = std::get<0>(key);
    memory.peak = memory.bytes = sane_bytes(memory.bytes + site.bytes);
    memory.sites.push_back(site);
  }
  return devices;
}

}  // namespace

void import_profile(const Trace& trace, size_t most_sites, Process& process) {
  const auto steps = trace.all<wire::StepTimes>();
  if (!steps.empty()) process.time = TimeReader(trace, steps.front()).read(most_sites);
  std::map<int, MemoryProfile> devices = memory_from_totals(trace, steps.empty() ? nullptr : &steps.front());
  if (devices.empty()) devices = memory_from_allocations(process);
  for (auto& [ordinal, memory] : devices) {
    std::ranges::stable_sort(memory.sites, std::greater(),
                             [](const MemoryAtSite& site) { return std::max(site.bytes, site.at_peak); });
    memory.sites.resize(std::min(memory.sites.size(), most_sites));
    memory.sites.shrink_to_fit();
    process.memory.push_back(std::move(memory));
  }
}

}  // namespace gputrace
