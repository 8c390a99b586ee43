// One process of the model while it is being filled: its clock, its stacks, and how far back its rings reach.
#pragma once

#include "analyzers/model/process.hpp"
#include "tests/accuracy/generator/script.hpp"
#include "tests/accuracy/model/history.hpp"

namespace accuracy {

struct Recording {
  const Plan& plan;
  const Lines& lines;
  gputrace::Process& process;
  Time clock_offset = 0;
  Time end = 0;               // Its death, or the reading.
  Time calls_since = 0;       // Older CUDA calls are overwritten,
  Time operations_since = 0;  // and so are older NCCL calls.

  std::map<std::pair<int, std::string>, uint32_t> frames;
  std::map<int, uint32_t> member_ids;  // By worker * groups + group.

  int64_t stamp(Time time) const { return time == 0 ? 0 : time + clock_offset; }
  // The step's line of the script, and the function of torch.distributed that it is in, if any.
  gputrace::Site site(const Step& step, const std::string& function = "");
  gputrace::Site site_of_call(const Step& step);
  uint32_t kernel(const std::string& name);
  uint32_t member_id(int worker, int group) const { return member_ids.at(key_of(worker, group)); }
  int key_of(int worker, int group) const { return worker * static_cast<int>(plan.groups.size()) + group; }
  // A process with one GPU works on its main thread.
  int thread_of(int worker) const;
  int watchdog_thread() const { return process.pid + 9; }
};

inline constexpr const char* kScript = "/job/train.py";

}  // namespace accuracy
