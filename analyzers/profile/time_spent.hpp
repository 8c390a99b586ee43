// What a process spends a step on, by activity and by line.
#pragma once

#include "analyzers/knowledge/activities.hpp"
#include "analyzers/model/job.hpp"

namespace gputrace {

// The activity that the calls alone suggest, without any stack samples.
Activity activity_of(TimeUse use);

// Times are for one step.
struct Portion {
  Activity activity = Activity::kHost;
  const TimeAtSite* total = nullptr;  // Null for what was not kept by place.
  TimeUse use = TimeUse::kWork;
  Site site;  // Where the process was seen, or else the call that ended the stretch.
  bool was_seen = false;
  bool is_certain = false;  // The frames or the call show the activity. Otherwise it is inferred from the next call.
  double share = 1;         // The portion's share of `total`.
  double ns = 0;
  double steady_ns = 0;  // Without what only a few steps spent, such as on a checkpoint.
  double lost_ns = 0;    // At most this much of `steady_ns` kept the GPU waiting.
  double idle_ns = 0;    // The part of `lost_ns` in which the GPU is known to have been idle.
};

struct TimeSpent {
  const Process* process;
  double steps;
  TimeUses mean;
  std::vector<Portion> portions;

  double sum(double Portion::*field, Activity activity) const;
};

// In the steps from that one on.
TimeSpent time_spent(const Process& process, Locator& locator, uint64_t from_step = 0);

// The portions of one activity at one of the user's lines.
struct Line {
  Activity activity;
  Site site;
  std::optional<Frame> frame;
  std::optional<Frame>
      after;  // For a pause without a stack sample, the line of the call before it. `frame` then has the call after it.
  bool is_certain = false;
  double ns = 0;
  double calls = 0;
};
// By that field, the largest first. The smallest portions are not looked up, and come without a frame.
std::vector<Line> lines_of(const Process& process, std::vector<Portion> portions, double Portion::*field,
                           Locator& locator);

// "at train.py:20", or "between train.py:30 and train.py:27". Empty if unknown.
std::string place_of(const Process& process, const Line& line);
// "data", as JSON has it.
std::string_view activity_name(Activity activity);
// "waiting for data"
std::string_view activity_words(Activity activity);

}  // namespace gputrace
