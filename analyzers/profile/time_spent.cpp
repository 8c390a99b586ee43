#include "analyzers/profile/time_spent.hpp"

#include <cmath>

#include "analyzers/describe/ranks.hpp"
#include "analyzers/knowledge/installed_code.hpp"
#include "analyzers/profile/pace.hpp"

namespace gputrace {
namespace {

using Classes = std::array<TimeAtSite::Class, kDurationClasses>;

// An activity that is intermittent by nature counts only if it occurred this often.
constexpr double kFewestOccasions = 6;

// The total time of the `steps` longest steps, each capped at four times the `rank`th longest.
double sum_of_longest(const Classes& classes, double steps, double rank) {
  double level = 0, passed = 0;
  for (auto one = classes.rbegin(); one != classes.rend() && passed < rank; ++one) {
    passed += one->steps;
    if (passed >= rank) level = one->ns / static_cast<double>(one->steps);
  }
  double sum = 0;
  for (auto one = classes.rbegin(); one != classes.rend() && steps > 0; ++one) {
    if (one->steps == 0) continue;
    const double taken = std::min<double>(steps, one->steps);
    sum += taken * std::min(one->ns / static_cast<double>(one->steps), 4 * level);
    steps -= taken;
  }
  return sum;
}

class Accountant {
 public:
  Accountant(const Process& process, Locator& locator, uint64_t from_step)
      : process_(process),
        time_(process.time),
        locator_(locator),
        from_step_(std::max(from_step, time_.first_warm_step)) {
    const bool is_whole = from_step_ == time_.first_warm_step;
    steps_ =
        static_cast<double>(is_whole ? time_.measured_steps : time_.open_step - std::min(from_step_, time_.open_step));
    steps_ = std::max(steps_, 1.0);
    mean_ = is_whole ? time_.mean : mean_since();
    typical_ = typical_step(time_, from_step_);
  }

  TimeSpent account() {
    TimeSpent spent{&process_, steps_, mean_};
    for (const TimeAtSite& total : time_.sites) {
      if (total.last_step >= from_step_) add_portions(total, spent.portions);
    }
    add_rest(spent.portions);
    for (Portion& portion : spent.portions) portion.steady_ns = std::min(portion.steady_ns, portion.ns);
    weigh_collections(spent.portions);
    for (Portion& portion : spent.portions) weigh_loss(portion);
    spent.portions.shrink_to_fit();
    return spent;
  }

 private:
  TimeUses mean_since() const {
    const bool are_all_recent = from_step_ >= time_.recent.front().first_step;
    TimeUses mean;
    float steps = 0;
    for (const StepSpan& span : are_all_recent ? time_.recent : time_.whole) {
      if (span.first_step < from_step_) continue;
      steps += static_cast<float>(span.steps);
      for (size_t use = 0; use < kTimeUses; ++use)
        mean.ns[use] += (span.each.ns[use] - mean.ns[use]) * static_cast<float>(span.steps) / steps;
    }
    return mean;
  }

  bool is_about_data(const std::vector<Frame>& frames, TimeUse use) {
    for (const Frame& frame : frames) {
      if (is_installed(frame.file)) continue;
      const auto [known, is_new] = lines_.try_emplace({frame.file, frame.line});
      if (is_new) known->second = locator_.source_line(process_, frame);
      // Skip the innermost frame, since a busy loop is often sampled at its own `for` line.
      if (&frame != &frames.front() && takes_next_item(known->second)) return true;
      if (use == TimeUse::kBeforeUpload && mentions_data(known->second)) return true;
    }
    return false;
  }

  Portion seen_portion(const TimeAtSite& total, Site site) {
    const std::vector<Frame> frames = process_.stacks.python(site.python);
    const std::optional<Activity> known = activity_of(frames);
    Portion portion{known.value_or(Activity::kHost), &total, total.use, site, true, known.has_value()};
    if (portion.activity != Activity::kHost && portion.activity != Activity::kResting) return portion;
    const bool awaits_batch = known && total.use == TimeUse::kBeforeUpload && time_.is_training();
    if (total.use == TimeUse::kLoading && !known) portion.activity = Activity::kCompilation;
    // Only in training is an iterator sure to give batches, and not requests.
    if (awaits_batch || (time_.is_training() && is_about_data(frames, total.use))) portion.activity = Activity::kData;
    return portion;
  }

  Portion unseen_portion(const TimeAtSite& total) const {
    Portion portion{activity_of(total.use), &total, total.use, total.site, false, total.use != TimeUse::kBeforeUpload};
    if (total.use != TimeUse::kPause && total.use != TimeUse::kBeforeUpload) return portion;
    // What follows a checkpoint's last copy is the writing of its file.
    if (activity_of(process_.stacks.python(total.before.python)) == Activity::kCheckpoint)
      portion.activity = Activity::kCheckpoint;
    else if (portion.activity == Activity::kData && !time_.is_training())
      portion.activity = Activity::kHost;
    return portion;
  }

  double steady_ns_of(const Portion& portion) const {
    const TimeAtSite& total = *portion.total;
    if (is_dense(total.use)) return mean_[total.use] > 0 ? portion.ns * typical_[total.use] / mean_[total.use] : 0;
    // New shapes make a job compile for a while after its start.
    const bool goes_on = static_cast<double>(time_.open_step - std::min(total.last_step, time_.open_step)) < steps_ / 4;
    const bool comes_and_goes = (portion.activity == Activity::kData && portion.is_certain) ||
                                (portion.activity == Activity::kCompilation && goes_on);
    const double rank = comes_and_goes ? kFewestOccasions : std::ceil(steps_ / 2);
    return portion.share * sum_of_longest(total.classes, steps_, rank) / steps_;
  }

  void add_portions(const TimeAtSite& total, std::vector<Portion>& portions) {
    constexpr double kFewestSamples = 3;
    double samples = 0;
    for (const TimeAtSite::Samples& stack : total.samples) samples += stack.count;
    const size_t first = portions.size();
    if (samples < kFewestSamples) {
      portions.push_back(unseen_portion(total));
    } else {
      for (const TimeAtSite::Samples& stack : total.samples) {
        portions.push_back(seen_portion(total, stack.site));
        portions.back().share = stack.count / samples;
      }
    }
    // After a slowdown, a place's longest steps are taken to be those since then.
    const double ns = is_dense(total.use) ? scaled_to_period(total) : sum_of_longest(total.classes, steps_, 1) / steps_;
    for (Portion& portion : std::span(portions).subspan(first)) {
      portion.ns = portion.share * ns;
      portion.steady_ns = steady_ns_of(portion);
    }
  }

  double scaled_to_period(const TimeAtSite& total) const {
    const double whole_ns = time_.mean[total.use] * static_cast<double>(time_.measured_steps);
    return whole_ns > 0 ? total.ns / whole_ns * mean_[total.use] : 0;
  }

  // So that the portions of each use add up to what it took.
  void add_rest(std::vector<Portion>& portions) const {
    TimeUses placed;
    for (const Portion& portion : portions) placed[portion.use] += static_cast<float>(portion.ns);
    for (Portion& portion : portions) {
      if (placed[portion.use] > mean_[portion.use]) portion.ns *= mean_[portion.use] / placed[portion.use];
    }
    for (size_t index = 0; index < kTimeUses; ++index) {
      const auto use = static_cast<TimeUse>(index);
      const double rest = mean_[use] - placed[use];
      if (rest <= mean_[use] / 100) continue;
      const double steady = is_dense(use) || is_wait(use) ? rest * typical_[use] / mean_[use] : 0;
      portions.push_back({.activity = activity_of(use), .use = use, .ns = rest, .steady_ns = steady});
    }
  }

  // Python's garbage collector can run at any line, so its places are counted together.
  void weigh_collections(std::vector<Portion>& portions) const {
    Classes classes{};
    for (const Portion& portion : portions) {
      for (size_t index = 0; portion.use == TimeUse::kCollection && portion.total != nullptr && index < classes.size();
           ++index) {
        classes[index].steps += portion.total->classes[index].steps;
        classes[index].ns += portion.total->classes[index].ns;
      }
    }
    const double all = sum_of_longest(classes, steps_, 1);
    for (Portion& portion : portions) {
      if (portion.use == TimeUse::kCollection && all > 0)
        portion.steady_ns = portion.ns * sum_of_longest(classes, steps_, kFewestOccasions) / all;
    }
  }

  // If the GPU were the slower, the host would wait for it sooner or later, if only for room in its queue of launches.
  bool host_sets_pace() const {
    constexpr uint64_t kMoreThanAnyQueue = 4096;
    const double waits = mean_.waits() + time_.open_wait_ns / steps_;
    return waits < mean_.total() / 10 && (process_.ended() || process_.launch_count > kMoreThanAnyQueue);
  }

  // The share of a use's time that made steps longer. Garbage collections that overlap the GPU's work do not.
  double share_that_shows(TimeUse use) const {
    const std::vector<StepSpan> steps = recent_steps(time_, from_step_);
    const double calm = quantile_of(steps, 0.25, [](const StepSpan& step) { return step.each.total(); });
    double all = 0, shown = 0;
    for (const StepSpan& step : steps) {
      all += step.each[use];
      shown += std::clamp<double>(step.each.total() - calm, 0, step.each[use]);
    }
    return all > 0 ? shown / all : 0;
  }

  void weigh_loss(Portion& portion) {
    const TimeAtSite* total = portion.total;
    if (is_wait(portion.use)) return;
    const bool has_total = total != nullptr && total->ns > 0;
    const double idle = portion.use == TimeUse::kAfterWait ? 1 : has_total ? total->idle_ns / total->ns : 0;
    double lost = idle + (has_total ? total->outlasting_ns / total->ns : 0);
    if (const double work_ns = time_.mean[TimeUse::kWork] * static_cast<double>(time_.measured_steps);
        portion.use == TimeUse::kWork && work_ns > 0)
      lost = time_.outlasting_work_ns / work_ns;
    if (portion.use == TimeUse::kCollection) {
      if (!collections_shown_) collections_shown_ = share_that_shows(portion.use);
      lost = std::max(lost, *collections_shown_);
    }
    portion.idle_ns = portion.steady_ns * idle;
    portion.lost_ns = portion.steady_ns * (host_sets_pace() ? 1 : std::min(lost, 1.0));
  }

  const Process& process_;
  const TimeProfile& time_;
  Locator& locator_;
  uint64_t from_step_;
  double steps_;
  TimeUses mean_;
  TimeUses typical_;
  std::optional<double> collections_shown_;
  std::map<std::pair<std::string, int>, std::string> lines_;
};

constexpr std::pair<std::string_view, std::string_view> kActivityWords[] = {
    {"data", "waiting for data"},
    {"garbage-collection", "garbage collection"},
    {"compilation", "compiling or loading kernels"},
    {"allocator", "allocating and freeing GPU memory"},
    {"checkpoint", "saving a checkpoint"},
    {"resting", "waiting for input or another thread"},
    {"host", "the host's own work"},
    {"launching", "launching work"},
    {"hidden-waits", "getting going again after a wait"},
    {"cpu", "waiting for a CPU"},
    {"gpu", "waiting for the GPU"},
    {"ranks", "waiting for other ranks"},
};

}  // namespace

Activity activity_of(TimeUse use) {
  using enum Activity;
  constexpr Activity kByUse[] = {kLaunching,  kAfterWait, kHost, kData, kCompilation,
                                 kCollection, kAllocator, kGpu,  kGpu,  kRanks};
  return kByUse[static_cast<size_t>(use)];
}

double TimeSpent::sum(double Portion::*field, Activity activity) const {
  double total = 0;
  for (const Portion& portion : portions) total += portion.activity == activity ? portion.*field : 0;
  return total;
}

TimeSpent time_spent(const Process& process, Locator& locator, uint64_t from_step) {
  return Accountant(process, locator, from_step).account();
}

std::vector<Line> lines_of(const Process& process, std::vector<Portion> portions, double Portion::*field,
                           Locator& locator) {
  constexpr size_t kMostLookedUp = 160;
  std::ranges::stable_sort(portions, std::greater(), field);
  std::map<std::pair<Activity, std::string>, Line> lines;
  for (size_t index = 0; index < portions.size() && portions[index].*field > 0; ++index) {
    const Portion& portion = portions[index];
    Line line{portion.activity, portion.site, {}, {}, portion.is_certain};
    if (index < kMostLookedUp && portion.total != nullptr) {
      line.frame = locator.location(process, portion.site);
      if (!portion.was_seen) line.after = locator.location(process, portion.total->before);
      if (line.after && line.frame &&
          std::tie(line.after->line, line.after->file) == std::tie(line.frame->line, line.frame->file))
        line.after.reset();
    }
    Line& merged = lines.try_emplace({line.activity, place_of(process, line)}, line).first->second;
    merged.ns += portion.*field;
    // Closely spaced calls are not counted, because only some of them are timed.
    if (portion.total != nullptr && portion.use != TimeUse::kWork)
      merged.calls +=
          portion.share * static_cast<double>(portion.total->calls) / static_cast<double>(process.time.measured_steps);
  }
  std::vector<Line> sorted;
  sorted.reserve(lines.size());
  for (auto& [key, line] : lines) sorted.push_back(std::move(line));
  std::ranges::stable_sort(sorted, std::greater(), &Line::ns);
  return sorted;
}

std::string place_of(const Process& process, const Line& line) {
  if (!line.frame) return "";
  const std::string place = short_location(process, *line.frame);
  return line.after ? fmt::format("between {} and {}", short_location(process, *line.after), place) : "at " + place;
}

std::string_view activity_name(Activity activity) { return kActivityWords[static_cast<size_t>(activity)].first; }
std::string_view activity_words(Activity activity) { return kActivityWords[static_cast<size_t>(activity)].second; }

}  // namespace gputrace
