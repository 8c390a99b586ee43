#include "analyzers/describe/ranks.hpp"

#include <algorithm>
#include <climits>

#include "tracer/format/hash.hpp"
#include "tracer/values/symbols.hpp"

namespace gputrace {

std::string name_of(const Process& process) { return names_of(Processes{&process}); }

std::string on_host(const Process& process) { return process.host == kUnnamedHost ? "" : " on " + process.host; }

std::string names_of(const Processes& processes) {
  std::map<int, std::set<int>> by_world;
  std::set<int> pids;
  bool has_nameless = false;
  for (const Process* process : processes) {
    if (process->rank)
      by_world[process->among_worlds ? process->world : -1].insert(*process->rank);
    else if (process->pid != 0)
      pids.insert(process->pid);
    else
      has_nameless = true;
  }
  std::vector<std::string> parts;
  parts.reserve(by_world.size() + 1);
  for (const auto& [world, ranks] : by_world) {
    parts.push_back(fmt::format("{} {}{}", ranks.size() == 1 ? "rank" : "ranks", ranges({ranks.begin(), ranks.end()}),
                                world >= 0 ? fmt::format(" of world {}", world) : ""));
  }
  if (!pids.empty())
    parts.push_back(
        fmt::format("{} {}", pids.size() == 1 ? "process" : "processes", ranges({pids.begin(), pids.end()})));
  if (has_nameless) parts.emplace_back("a process");
  return join(parts, " and ", 4);
}

std::string names_of(const Members& members) {
  const Members& all = members.front()->communicator->members;
  if (all.size() == 1 || all.front()->process != all.back()->process) return names_of(processes_of(members));
  std::vector<int> ordinals;
  for (const Member* member : members) ordinals.push_back(member->device);
  return fmt::format("cuda:{}", ranges(ordinals));
}

std::vector<int> ranks_of(const Processes& processes) {
  std::vector<int> ranks;
  for (const Process* process : processes) {
    if (process->rank) ranks.push_back(*process->rank);
  }
  std::ranges::sort(ranks);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

Processes processes_of(const Members& members) {
  Processes processes;
  for (const Member* member : members) processes.push_back(member->process);
  return processes;
}

Processes in_rank_order(Processes processes) {
  std::ranges::sort(processes, {}, [](const Process* process) {
    return std::tuple(process->world, process->rank.value_or(INT_MAX), process->started_ns, process->pid, process);
  });
  processes.erase(std::unique(processes.begin(), processes.end()), processes.end());
  return processes;
}

std::string ending_of(const Process& process) {
  if (process.state == State::kRunning) return "is running";
  if (!process.provenance.is_traced && !process.signal && !process.exit_code && !process.signal_from_parent)
    return process.ended() ? "failed" : "has an unknown ending";
  if (process.state == State::kUnknown) return "is on another host and has recorded no exit";
  if (process.signal_from_parent) {
    return fmt::format("was ended by its launcher with {}",
                       signal_name(process.signal.value_or(*process.signal_from_parent)));
  }
  if (process.exit_code) return fmt::format("exited with status {}", *process.exit_code);
  return process.signal ? fmt::format("was killed by {}", signal_name(*process.signal)) : "was killed";
}

std::string short_location(const Process& process, const Frame& frame) {
  if (frame.file.empty()) return fmt::format("{} in {}", bare_function_name(frame.function), base_name(frame.library));
  std::string_view file = frame.file;
  if (!process.directory.empty() && file.starts_with(process.directory + '/'))
    file.remove_prefix(process.directory.size() + 1);
  if (contains(file, "/ipykernel_")) return fmt::format("cell line {}", frame.line);
  return fmt::format("{}:{}", file.size() > 32 ? base_name(file) : file, frame.line);
}

std::string where(Locator& locator, const Process& process, Site site) {
  const std::optional<Frame> frame = locator.location(process, site);
  return frame ? short_location(process, *frame) : "an unknown place";
}

const Group* group_of(const Communicator& communicator) {
  const auto digest_of = [](const Communicator& one) {
    uint64_t digest = 0;
    for (const Member* member : one.members) digest = mix(digest, member->process->rank.value_or(-1));
    return one.complete() ? digest : 0;
  };
  const Member& first = *communicator.members.front();
  const uint64_t digest = digest_of(communicator);
  std::vector<const Group*> groups;
  for (const Group& group : first.process->groups) {
    if (group.digest == digest && group.size == communicator.size) groups.push_back(&group);
  }
  if (groups.size() < 2) return groups.empty() ? nullptr : groups.front();
  // A communicator is created either with its group or at the group's first use. Only in the former case are
  // communicators in the same order as their groups.
  Members alike;
  for (const Member& member : first.process->members) {
    if (digest_of(*member.communicator) == digest) alike.push_back(&member);
  }
  const bool came_with_groups = std::ranges::all_of(alike, [&](const Member* member) {
    return member == alike.front() ||
           passes(first.process->stacks.python(member->site.python), Landmark::kGroupCreation);
  });
  if (!came_with_groups || alike.size() != groups.size()) return nullptr;
  return groups[std::ranges::find(alike, &first) - alike.begin()];
}

std::string at_step(std::optional<uint64_t> step) { return step ? " at step " + with_commas(*step) : ""; }

std::string communicator_name(Locator& locator, const Communicator& communicator) {
  const Member& first = *communicator.members.front();
  if (!first.process->provenance.is_traced) {
    if (first.group.empty()) return fmt::format("a communicator of {} ranks", communicator.size);
    std::string name = first.group == "default" ? "the default group" : "group " + first.group;
    if (first.group == "default" || !first.world_ranks) return name;
    return fmt::format("{} (ranks {})", name, ranges(*first.world_ranks));
  }
  if (const Group* group = group_of(communicator); group != nullptr && !group->name.empty())
    return fmt::format("group {} ({})", group->name, names_of(communicator.members));
  return fmt::format("the {}communicator created at {}",
                     communicator.size > 0 ? fmt::format("{}-rank ", communicator.size) : "",
                     where(locator, *first.process, first.site));
}

std::vector<std::string> rank_cells(const Members& members) {
  std::set<std::string> hosts;
  std::vector<int> ordinals, ranks;
  for (const Member* member : members) {
    hosts.insert(member->process->host);
    if (member->device != kNoDevice || member->process->provenance.is_traced) ordinals.push_back(member->device);
    ranks.push_back(member->process->rank.value_or(member->rank));
  }
  const Process& first = *members.front()->process;
  if (!first.provenance.is_traced) {
    hosts.erase(std::string(kUnnamedHost));
    return {ranks.front() >= 0 ? ranges(ranks) : names_of(members),
            hosts.empty() ? "?" : join({hosts.begin(), hosts.end()}, ", ", 2),
            ordinals.empty() ? "?" : "cuda:" + ranges(ordinals)};
  }
  return {first.among_worlds ? names_of(members) : ranges(ranks),
          hosts.size() <= 2 ? join({hosts.begin(), hosts.end()}) : counted(hosts.size(), "host"),
          members.size() == 1 ? gpu_name(first, ordinals.front()) : fmt::format("cuda:{}", ranges(ordinals))};
}

std::vector<std::string> transport_settings(const Process& process) {
  std::vector<std::string> settings;
  for (const auto& [name, value] : process.variables) {
    if (name.starts_with("NCCL_")) settings.push_back(first_line(fmt::format("{}={}", name, value), 80));
  }
  return settings;
}

}  // namespace gputrace
