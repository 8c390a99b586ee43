#include "analyzers/profile/memory_use.hpp"

#include <algorithm>

#include "analyzers/knowledge/purposes.hpp"

namespace gputrace {
namespace {

using Spans = std::span<const MemoryProfile::Span>;

// Each quarter of the levels, including the last, must have added about its share of the growth.
bool rises_steadily(const std::vector<uint64_t>& levels) {
  constexpr size_t kFewestRises = 6;
  if (levels.size() <= kFewestRises || levels.back() <= levels.front()) return false;
  size_t rises = 0, last_rise = 0;
  for (size_t index = 1; index < levels.size(); ++index) {
    if (levels[index] <= levels[index - 1]) continue;
    ++rises;
    last_rise = index;
  }
  const size_t last = levels.size() - 1;
  if (rises < kFewestRises || last - last_rise > std::max<size_t>(2 * last / rises, 2)) return false;
  const double rate = static_cast<double>(levels.back() - levels.front()) / static_cast<double>(last);
  for (size_t quarter = 0; quarter < 4; ++quarter) {
    const size_t from = last * quarter / 4, to = last * (quarter + 1) / 4;
    if (static_cast<double>(levels[to] - levels[from]) < rate * static_cast<double>(to - from) / 3) return false;
  }
  return true;
}

}  // namespace

Moment telling_moment(const MemoryProfile& memory) {
  return memory.bytes < memory.peak / 2 ? Moment::kPeak : Moment::kEnd;
}

std::vector<LibraryMemory> libraries_of(const Process& process, const MemoryProfile& memory, Moment moment,
                                        Locator& locator) {
  std::vector<LibraryMemory> libraries;
  const auto library_named = [&](const Allocator& allocator) -> LibraryMemory& {
    const auto known =
        std::ranges::find_if(libraries, [&](const LibraryMemory& one) { return one.allocator.name == allocator.name; });
    return known != libraries.end() ? *known : libraries.emplace_back(LibraryMemory{allocator});
  };
  uint64_t placed = 0;
  for (const MemoryAtSite& site : memory.sites) {
    const uint64_t bytes = moment == Moment::kPeak ? site.at_peak : site.bytes;
    if (bytes == 0) continue;
    LibraryMemory& library = library_named(allocator_of(process.stacks, site.site));
    const std::optional<Frame> frame = locator.location(process, site.site);
    auto line = std::ranges::find_if(library.lines, [&](const MemoryLine& one) {
      return frame && one.frame &&
             std::tie(one.frame->line, one.frame->file, one.frame->function) ==
                 std::tie(frame->line, frame->file, frame->function);
    });
    if (line == library.lines.end()) line = library.lines.insert(line, {site.site, frame});
    line->bytes += bytes;
    line->grown += bytes - std::min(bytes, site.settled);
    library.bytes += bytes;
    placed += bytes;
  }
  if (const uint64_t all = moment == Moment::kPeak ? memory.peak : memory.bytes; placed < all)
    library_named({"other places"}).bytes += all - placed;
  for (LibraryMemory& library : libraries) std::ranges::stable_sort(library.lines, std::greater(), &MemoryLine::bytes);
  std::ranges::stable_sort(libraries, std::greater(), &LibraryMemory::bytes);
  return libraries;
}

const MemoryProfile* memory_on(const Process& process, int ordinal) {
  const auto found = std::ranges::find(process.memory, ordinal, &MemoryProfile::ordinal);
  return found != process.memory.end() ? &*found : nullptr;
}

uint64_t GpuUsers::peak() const {
  uint64_t sum = 0;
  for (const auto& [process, memory] : users) sum += memory->peak;
  return sum;
}

std::vector<GpuUsers> gpu_users(const Job& job) {
  std::vector<GpuUsers> gpus;
  std::map<std::pair<std::string_view, std::string_view>, size_t> index_of;
  for (const auto& process : job.processes) {
    for (const MemoryProfile& memory : process->memory) {
      const Device* device = process->device(memory.ordinal);
      if (device == nullptr || memory.peak == 0) continue;
      const auto [known, is_new] = index_of.try_emplace({process->host, device->uuid}, gpus.size());
      if (is_new) gpus.push_back({process.get(), device});
      gpus[known->second].users.emplace_back(process.get(), &memory);
    }
  }
  return gpus;
}

std::optional<Growth> growth_of(const Process& process, const MemoryProfile& memory) {
  // A loop that loads a model's weights is meant to grow.
  if (passes(process.stacks.python(process.steps.site.python), Landmark::kModelLoading)) return std::nullopt;
  // Leave out the last span, which may hold a clean-up or a final burst such as an evaluation.
  if (memory.spans.size() < 2) return std::nullopt;
  const size_t end = memory.spans.size() - 1, warm = (kWarmUpSteps + memory.span_steps - 1) / memory.span_steps;
  // A leak may have begun late.
  for (size_t length = end - std::min(end, warm); length >= 8; length /= 2) {
    const Spans spans = Spans(memory.spans).subspan(end - length, length);
    // Memory that is freed later was not leaked, so each level is the least that was held from then on.
    std::vector<uint64_t> levels(length, spans.back().last);
    for (size_t index = length - 1; index-- > 0;) levels[index] = std::min(spans[index].last, levels[index + 1]);
    // Growing back to an earlier level, as after each epoch, is not a leak either.
    uint64_t earlier_most = levels.front();
    for (const MemoryProfile::Span& span : Spans(memory.spans).subspan(warm, end - length - warm))
      earlier_most = std::max(earlier_most, span.last);
    const bool is_news = levels.back() > earlier_most + (levels.back() - levels.front()) / 2;
    if (is_news && rises_steadily(levels))
      return Growth{(end - length + 1) * memory.span_steps, end * memory.span_steps, levels.back() - levels.front(),
                    levels.back()};
    // The tail of a slow approach to a limit looks straight too, so a late start needs many steps of its own.
    if (length < 32) break;
  }
  return std::nullopt;
}

std::pair<Allocator, std::optional<MemoryLine>> fastest_grower(const std::vector<LibraryMemory>& libraries) {
  std::pair<Allocator, std::optional<MemoryLine>> fastest;
  for (const LibraryMemory& library : libraries) {
    for (const MemoryLine& line : library.lines) {
      if (line.grown > (fastest.second ? fastest.second->grown : 0)) fastest = {library.allocator, line};
    }
  }
  return fastest;
}

}  // namespace gputrace
