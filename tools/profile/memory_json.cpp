#include "analyzers/profile/memory_use.hpp"
#include "tools/profile/memory.hpp"

namespace gputrace {
namespace {

Json libraries_json(const Report& report, const Process& process, const MemoryProfile& memory) {
  constexpr size_t kMostLines = 12;
  const std::vector<LibraryMemory> at_end = libraries_of(process, memory, Moment::kEnd, report.locator);
  Json libraries = Json::array();
  for (const LibraryMemory& library : libraries_of(process, memory, Moment::kPeak, report.locator)) {
    Json lines = Json::array();
    for (const MemoryLine& line : std::span(library.lines).first(std::min(library.lines.size(), kMostLines))) {
      lines.push_back({{"peak_bytes", line.bytes},
                       {"grown_bytes", line.grown},
                       {"place", line.frame ? Json(short_location(process, *line.frame)) : Json()},
                       {"location", location_json(process, line.frame, report.locator)}});
    }
    const auto last = std::ranges::find_if(
        at_end, [&](const LibraryMemory& one) { return one.allocator.name == library.allocator.name; });
    const Allocator::Kind kind = library.allocator.kind;
    libraries.push_back({{"name", library.allocator.name},
                         {"caches", kind == Allocator::Kind::kCache || kind == Allocator::Kind::kArena},
                         {"peak_bytes", library.bytes},
                         {"bytes", last != at_end.end() ? last->bytes : 0},
                         {"lines", lines}});
  }
  return libraries;
}

Json user_json(const Report& report, const Process& process, const MemoryProfile& memory, bool in_full) {
  if (!in_full) return {{"name", name_of(process)}, {"rank", or_null(process.rank)}, {"peak_bytes", memory.peak}};
  const std::optional<Growth> growth = growth_of(process, memory);
  Json json{{"process", process.id()},
            {"name", name_of(process)},
            {"rank", or_null(process.rank)},
            {"ordinal", memory.ordinal},
            {"bytes", memory.bytes},
            {"peak_bytes", memory.peak},
            {"peak_step", or_null(memory.peak_step)},
            {"growth_bytes_per_step", growth ? Json(static_cast<uint64_t>(growth->bytes_per_step())) : Json()}};
  Json series = Json::array();
  for (size_t index = 0; index < memory.spans.size(); ++index)
    series.push_back({{"step", index * memory.span_steps},
                      {"peak_bytes", memory.spans[index].most},
                      {"bytes", memory.spans[index].last}});
  json.update({{"libraries", libraries_json(report, process, memory)}, {"series", series}});
  return json;
}

// Other programs' memory on the GPU. The shim records it only when an allocation fails or a program finds little free.
Json others_json(const Job& job, const GpuUsers& gpu) {
  Json others = Json::array();
  for (const auto& [process, memory] : gpu.users) {
    const auto state =
        std::find_if(process->memory_states.rbegin(), process->memory_states.rend(),
                     [ordinal = memory->ordinal](const MemoryState& one) { return one.ordinal == ordinal; });
    if (state == process->memory_states.rend()) continue;
    const auto is_ours = [&](const MemoryState::Holder& holder) {
      return std::ranges::any_of(
          job.processes, [&](const auto& one) { return one->pid == holder.pid && one->host == gpu.first->host; });
    };
    // In a container NVML reports the host's pids, so the job's own processes cannot be told from the rest.
    if (std::ranges::none_of(state->holders, is_ours)) continue;
    for (const MemoryState::Holder& holder : state->holders) {
      if (!is_ours(holder)) others.push_back({{"pid", holder.pid}, {"bytes", holder.bytes}});
    }
    break;
  }
  return others;
}

}  // namespace

Json memory_json(const Report& report, std::optional<int> rank, size_t most_in_full) {
  std::vector<GpuUsers> gpus = gpu_users(*report.job);
  std::erase_if(gpus, [&](const GpuUsers& gpu) {
    return rank &&
           std::ranges::none_of(gpu.users, [&](const auto& user) { return user.first->rank.value_or(0) == *rank; });
  });
  if (gpus.empty() && rank)
    throw InputError(fmt::format("run {} has no GPU memory of rank {}", report.selection.run, *rank));
  if (gpus.size() > most_in_full) std::ranges::stable_sort(gpus, std::greater(), &GpuUsers::peak);
  Json json = document_head();
  json.update({{"run", report.selection.run}, {"gpus", Json::array()}});
  for (const GpuUsers& gpu : gpus) {
    const bool in_full = json["gpus"].size() < most_in_full;
    Json users = Json::array();
    for (const auto& [process, memory] : gpu.users) users.push_back(user_json(report, *process, *memory, in_full));
    Json entry{{"host", gpu.first->host}, {"title", gpu_name(*gpu.first, gpu.device->ordinal)}};
    if (in_full) entry.update(to_json(*gpu.device));
    entry.update({{"total_bytes", gpu.device->total_bytes},
                  {"peak_bytes", gpu.peak()},
                  {"processes", users},
                  {"other_processes", others_json(*report.job, gpu)}});
    json["gpus"].push_back(std::move(entry));
  }
  return json;
}

}  // namespace gputrace
