#include "shim/recording/step_times.hpp"

#include <numeric>

#include "tracer/format/hash.hpp"

namespace gputrace::shim {
namespace {

constexpr uint32_t kMostSpans = 128, kMostTotals = 1024;

// A float would stop growing long before a week is over, so sums are made here and only stored as floats.
struct Sum {
  uint64_t ticks[kTimeUses];
  uint64_t steps;
  uint64_t longest_ticks;
  wire::Id longest;

  uint64_t total() const { return std::accumulate(std::begin(ticks), std::end(ticks), uint64_t{0}); }
  void add(const Sum& other) {
    for (size_t use = 0; use < kTimeUses; ++use) ticks[use] += other.ticks[use];
    steps += other.steps;
    note_stretch(other.longest, other.longest_ticks);
  }
  void note_stretch(wire::Id id, uint64_t duration) {
    if (duration <= longest_ticks) return;
    longest = id;
    longest_ticks = duration;
  }
  wire::StepSpan span(uint64_t next_step, uint64_t now) const {
    wire::StepSpan result{next_step - steps, now, static_cast<uint32_t>(steps), longest};
    for (size_t use = 0; use < kTimeUses; ++use) result.ticks[use] = static_cast<float>(ticks[use]);
    return result;
  }
};

struct Times {
  std::atomic<wire::StepTimes*> record;
  Sum open;
  Sum last_whole;  // The last span of those that cover the run.
  uint64_t whole_steps;
  uint64_t slowest_ticks;
  WordMap<wire::Id, size_t{4} * kMostTotals> totals;
  uint32_t total_count;
};
PER_TRACE(Times, times);

wire::StepSpan* recent_spans(wire::StepTimes& record) { return reinterpret_cast<wire::StepSpan*>(&record + 1); }
wire::StepSpan* whole_spans(wire::StepTimes& record) { return recent_spans(record) + record.capacity; }

bool is_warm(wire::StepTimes& record) {
  return load_acquire(record.open_step) >= load_acquire(record.first_step) + kWarmUpSteps;
}

// A late definition is overwritten in time, so a lasting record must not refer to one.
wire::Site lasting(wire::Site site) {
  return {wire::is_late(site.native) ? 0 : site.native, wire::is_late(site.python) ? 0 : site.python};
}

wire::Id place_of(wire::Site site) { return site.python != 0 ? site.python : site.native; }

// Closely spaced calls are at many places, and must leave room for the pauses and waits, which matter more.
wire::Id total_for(TimeUse use, wire::Site site, wire::Site before) {
  const uint64_t key = mix(mix(place_of(site), place_of(before)), static_cast<uint64_t>(use) + 1);
  if (const wire::Id known = times.totals.find(key)) return known;
  const uint64_t room =
      std::min<uint64_t>(kMostTotals, session.writer.definition_capacity() / 16 / sizeof(wire::TimeTotal));
  const bool is_placed = place_of(site) != 0 || place_of(before) != 0;
  if (is_placed && times.total_count >= (is_dense(use) ? room / 2 : room)) return total_for(use, {}, {});
  const wire::Id made = session.writer.try_define(wire::TimeTotal{{}, site, before, use});
  times.total_count += made != 0 ? 1 : 0;
  times.totals.set(key, made);
  return made;
}

void join_in_pairs(wire::StepTimes& record) {
  wire::StepSpan* spans = whole_spans(record);
  for (size_t index = 0; index < record.capacity / 2; ++index) {
    const wire::StepSpan first = spans[2 * index];
    wire::StepSpan joined = spans[2 * index + 1];
    joined.first_step = first.first_step;
    joined.steps += first.steps;
    for (size_t use = 0; use < kTimeUses; ++use) joined.ticks[use] += first.ticks[use];
    spans[index] = joined;
  }
  store_release(record.whole_count, record.capacity / 2);
  times.whole_steps = spans[record.whole_count - 1].steps;
}

void add_to_whole(wire::StepTimes& record, uint64_t step, uint64_t now) {
  const bool begins_span = record.whole_count == 0 || times.last_whole.steps >= times.whole_steps;
  if (begins_span && record.whole_count == record.capacity) join_in_pairs(record);
  if (begins_span) times.last_whole = {};
  times.last_whole.add(times.open);
  const uint32_t count = record.whole_count + (begins_span ? 1 : 0);
  whole_spans(record)[count - 1] = times.last_whole.span(step, now);
  store_release(record.whole_count, count);
}

wire::StepTimes* make_record() {
  static constexpr char kEmptySpans[size_t{2} * kMostSpans * sizeof(wire::StepSpan)]{};
  const uint32_t capacity = session.writer.definition_capacity() >= 1 << 20 ? kMostSpans : kMostSpans / 4;
  const std::string_view tail(kEmptySpans, size_t{2} * capacity * sizeof(wire::StepSpan));
  return session.writer.find<wire::StepTimes>(session.writer.try_define(wire::StepTimes{{}, capacity}, tail));
}

}  // namespace

wire::Id add_time(TimeUse use, wire::Site site, wire::Site before, uint64_t ticks, bool gpu_was_idle) {
  wire::StepTimes* record = times.record.load(kRelaxed);
  times.open.ticks[static_cast<size_t>(use)] += ticks;
  const wire::Id id = record != nullptr && is_warm(*record) ? total_for(use, lasting(site), lasting(before)) : 0;
  auto* total = session.writer.find<wire::TimeTotal>(id);
  if (total == nullptr) return 0;
  if (total->era != record->era) *total = {{}, total->site, total->before, use, {}, record->era};
  if (total->open_step != record->open_step) wire::close_open_step(*total, session.writer.header().clock.ns_per_tick);
  total->open_step = record->open_step;
  total->open = {total->open.ticks + ticks, total->open.idle + (gpu_was_idle ? ticks : 0), total->open.calls + 1};
  if (!is_wait(use)) times.open.note_stretch(id, ticks);
  return id;
}

void add_outlasting(wire::Id total, uint64_t ticks) {
  if (auto* record = session.writer.find<wire::TimeTotal>(total))
    record->outlasting += ticks;
  else if (wire::StepTimes* steps = times.record.load(kRelaxed))
    steps->outlasting_work += ticks;
}

void restart_steps(StepBasis basis, uint64_t step) {
  if (times.record == nullptr) times.record = make_record();
  wire::StepTimes* record = times.record;
  if (record == nullptr) return;
  *record = {{}, record->capacity, record->era + 1, basis, 0, 0, step, step};
  times.open = {};
  times.whole_steps = 1;
  times.slowest_ticks = 0;
}

void advance_to_step(uint64_t step, uint64_t now) {
  wire::StepTimes* record = times.record.load(kRelaxed);
  if (record == nullptr || step <= record->open_step) return;
  Sum& open = times.open;
  open.steps = step - record->open_step;
  const wire::StepSpan span = open.span(step, now);
  recent_spans(*record)[record->recent_count % record->capacity] = span;
  store_release(record->recent_count, record->recent_count + 1);
  add_to_whole(*record, step, now);
  if (is_warm(*record)) {
    for (size_t use = 0; use < kTimeUses; ++use) record->measured[use] += open.ticks[use];
    record->measured_steps += open.steps;
    if (open.total() > times.slowest_ticks) record->slowest = span;
    times.slowest_ticks = std::max(times.slowest_ticks, open.total());
  }
  store_release(record->open_step, step);
  open = {};
}

StepPosition position_of(uint64_t step) {
  wire::StepTimes* record = times.record;
  if (record == nullptr) return {};
  return {load_acquire(record->era), step, step >= load_acquire(record->first_step) + kWarmUpSteps};
}

StepBasis step_basis() {
  wire::StepTimes* record = times.record;
  return record != nullptr ? load_acquire(record->basis) : StepBasis::kNone;
}

}  // namespace gputrace::shim
