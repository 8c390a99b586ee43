// PyTorch's Flight Recorder dumps, from 2.4 on.
#include <fmt/core.h>

#include <algorithm>
#include <unordered_map>

#include "analyzers/knowledge/printed_names.hpp"
#include "analyzers/sources/dumps/plain_data.hpp"
#include "analyzers/sources/dumps/recording.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/text.hpp"
#include "tracer/reader/limits.hpp"
#include "tracer/values/input_error.hpp"

namespace gputrace {
namespace {

using Entry = Recording::Entry;

constexpr std::string_view kDigits = "0123456789";
constexpr int64_t kMostCalls = int64_t{1} << 48, kLatestTime = int64_t{1} << 62;
constexpr int64_t kDefaultTimeoutMs = 600'000, kLongestTimeoutMs = int64_t{1} << 36;

int rank_in_name(std::string_view name) {
  name = slice(name, 0, name.find_last_of(kDigits) + 1);
  const int rank = parse_integer(slice(name, name.find_last_not_of(kDigits) + 1)).value_or(-1);
  if (rank < 0 || rank >= limits::kRanks)
    throw InputError("a dump does not say which rank wrote it, so its name must end in the rank, as in `dump_3`");
  return rank;
}

// The fields of an entry that matter here.
struct Fields {
  Plain record_id, pg_id, process_group, collective_seq_id, p2p_seq_id, profiling_name, time_created_ns, input_sizes,
      input_dtypes, output_sizes, output_dtypes, state, retired, timeout_ms, frames;

  Plain* named(std::string_view name) {
    static constexpr std::pair<std::string_view, Plain Fields::*> kFields[] = {
        {"record_id", &Fields::record_id},
        {"pg_id", &Fields::pg_id},
        {"process_group", &Fields::process_group},
        {"collective_seq_id", &Fields::collective_seq_id},
        {"seq_id", &Fields::collective_seq_id},
        {"p2p_seq_id", &Fields::p2p_seq_id},
        {"profiling_name", &Fields::profiling_name},
        {"time_created_ns", &Fields::time_created_ns},
        {"input_sizes", &Fields::input_sizes},
        {"input_dtypes", &Fields::input_dtypes},
        {"output_sizes", &Fields::output_sizes},
        {"output_dtypes", &Fields::output_dtypes},
        {"state", &Fields::state},
        {"retired", &Fields::retired},
        {"timeout_ms", &Fields::timeout_ms},
        {"frames", &Fields::frames}};
    for (const auto& [known, field] : kFields) {
      if (known == name) return &(this->*field);
    }
    return nullptr;
  }
};

class DumpReader {
 public:
  DumpReader(const PlainData& data, RankLists& lists, Recording& dump) : data_(data), lists_(lists), dump_(dump) {}

  void read() {
    read_groups();
    for (const std::string_view key : {"nccl_version", "comm_lib_version"})
      dump_.nccl_version += slice(data_.find(data_.root, key).text(), 0, 32);
    const std::span<const Plain> entries = data_.items(data_.find(data_.root, "entries"));
    dump_.entries.reserve(entries.size());
    dump_.is_whole = !entries.empty();
    for (const Plain& entry : entries) {
      Fields fields;
      data_.for_each_field(entry, [&](Plain name, Plain value) {
        if (Plain* field = fields.named(name.text())) *field = value;
      });
      dump_.is_whole &= fields.record_id.number(-1) == &entry - entries.data();
      add_entry(fields);
    }
    finish_by_statuses();
  }

 private:
  void read_groups() {
    data_.for_each_field(data_.find(data_.root, "pg_config"), [&](Plain name, Plain config) {
      add_group({.name = std::string(slice(name.text(), 0, 200)),
                 .description = std::string(slice(data_.find(config, "desc").text(), 0, 200)),
                 .ranks = ranks_in(data_.find(config, "ranks"))});
    });
    data_.for_each_field(data_.find(data_.root, "pg_status"), [&](Plain id, Plain status) {
      const auto count = [&](std::string_view key) {
        return std::clamp<int64_t>(data_.find(status, key).number(-1), -1, kMostCalls);
      };
      dump_.statuses[id.number()] = {count("last_enqueued_collective"), count("last_completed_collective")};
    });
  }

  std::shared_ptr<const std::vector<int>> ranks_in(Plain ranks) {
    std::string text(ranks.text());
    for (const Plain& rank : data_.items(ranks)) text += fmt::format("{},", rank.number(-1));
    return lists_.of(text);
  }

  uint32_t add_group(Recording::Group group) {
    if (dump_.groups.size() == limits::kDumpGroups)
      throw InputError(fmt::format("it has over {} groups, which is the limit", limits::kDumpGroups));
    group_indices_[hash_text(group.backend, hash_text(group.name))] = dump_.groups.size();
    dump_.groups.push_back(std::move(group));
    return dump_.groups.size() - 1;
  }

  // One group may have Gloo for the CPU beside NCCL, and each counts its own calls.
  uint32_t group_of(const Fields& fields, std::string_view backend) {
    const std::span<const Plain> names = data_.items(fields.process_group);
    const std::string_view name = names.empty() ? "0" : slice(names.front().text(), 0, 200);
    backend = backend.starts_with("nccl") || backend.empty() ? "nccl" : slice(backend, 0, 16);
    const uint64_t name_hash = hash_text(name);
    if (const auto known = group_indices_.find(hash_text(backend, name_hash)); known != group_indices_.end())
      return known->second;
    const auto configured = group_indices_.find(hash_text("", name_hash));
    Recording::Group group{std::string(name), std::string(names.size() > 1 ? slice(names[1].text(), 0, 200) : "")};
    if (configured != group_indices_.end()) group = dump_.groups[configured->second];
    group.backend = backend;
    group.local_id = fields.pg_id.number(-1);
    return add_group(std::move(group));
  }

  // The name is such as "nccl:all_reduce" or "nccl:send 0->3".
  void add_entry(const Fields& fields) {
    std::string_view name = slice(fields.profiling_name.text(), 0, 100);
    const std::string_view backend = contains(name, ":") ? take_until(name, ':') : "";
    const auto [known, is_new] = operations_.try_emplace(name);
    if (is_new) known->second = operation_named(name);
    const bool is_completed = fields.state.text() == "completed";
    Entry entry{.operation = known->second.value_or(Operation{}),
                .group = group_of(fields, backend),
                .is_understood = known->second.has_value(),
                .is_only_retired = !is_completed && fields.retired.number() != 0,
                .record = fields.record_id.number(),
                .timeout_ns =
                    1'000'000 * std::clamp<int64_t>(fields.timeout_ms.number(kDefaultTimeoutMs), 1, kLongestTimeoutMs)};
    Operation& operation = entry.operation;
    operation.sequence = std::clamp<int64_t>(fields.collective_seq_id.number(), 0, kMostCalls);
    operation.called_ns = std::clamp<int64_t>(fields.time_created_ns.number(), 1, kLatestTime);
    operation.progress = is_completed || entry.is_only_retired ? Progress::kFinished : Progress::kEnqueued;
    operation.site = site_of(fields.frames);
    if (is_transfer(operation.kind)) {
      operation.root = parse_integer(slice(name, name.find_last_not_of(kDigits) + 1)).value_or(-1);
      entry.is_understood = operation.root >= 0;
    }
    // Parts of an uneven gather or scatter, which differ from rank to rank.
    if (!name.ends_with("_oop")) set_size(fields, dump_.groups[entry.group], operation);

    const std::tuple call(entry.group, operation.sequence, fields.p2p_seq_id.number());
    const bool is_same_call = !dump_.entries.empty() && call == last_call_;
    last_call_ = call;
    if (name == "coalesced" && is_same_call) return end_coalescing(entry);
    entry.joins_previous = is_same_call;
    dump_.entries.push_back(entry);
  }

  // The operations of a coalesced call have no state of their own. The entry that follows them has it.
  void end_coalescing(const Entry& end) {
    for (auto part = dump_.entries.rbegin(); part != dump_.entries.rend(); ++part) {
      part->operation.progress = end.operation.progress;
      part->is_only_retired = end.is_only_retired;
      if (!part->joins_previous) break;
    }
    last_call_ = {};
    std::get<0>(last_call_) = UINT32_MAX;
  }

  // A dump of only the active entries lacks the entry that ends a coalesced call, whose operations then look unfinished
  // for ever. So mark them finished if their group's status is idle.
  void finish_by_statuses() {
    for (Entry& entry : dump_.entries) {
      const auto status = dump_.statuses.find(dump_.groups[entry.group].local_id);
      const bool is_idle = status != dump_.statuses.end() && status->second.completed > 0 &&
                           status->second.completed == status->second.enqueued;
      if (is_idle && entry.operation.progress != Progress::kFinished) {
        entry.operation.progress = Progress::kFinished;
        entry.is_only_retired = true;
      }
    }
  }

  uint64_t elements_in(Plain shapes) const {
    constexpr size_t kMostShapes = 1 << 12, kMostDimensions = 32;
    const auto first = [](std::span<const Plain> all, size_t most) { return all.first(std::min(all.size(), most)); };
    uint64_t total = 0;
    for (const Plain& shape : first(data_.items(shapes), kMostShapes)) {
      uint64_t elements = 1;
      for (const Plain& size : first(data_.items(shape), kMostDimensions)) elements *= size.number();
      total += elements;
    }
    return total;
  }

  // Sets the size as NCCL counts it, from the input or the output, whichever must be the same on all ranks.
  void set_size(const Fields& fields, const Recording::Group& group, Operation& operation) const {
    using enum OperationKind;
    if (operation.kind == kAllToAll) return;
    const bool is_by_output = operation.kind == kAllGather || operation.kind == kScatter ||
                              operation.kind == kReceive || data_.items(fields.input_sizes).empty();
    const std::span<const Plain> types = data_.items(is_by_output ? fields.output_dtypes : fields.input_dtypes);
    operation.count = elements_in(is_by_output ? fields.output_sizes : fields.input_sizes);
    operation.type = types.empty() ? kUnstated : type_named(types.front().text());
    if ((operation.kind == kAllGather || operation.kind == kReduceScatter) && group.ranks)
      operation.count /= group.ranks->size();
    if (operation.is_barrier) std::tie(operation.count, operation.type) = std::pair(1, type_named("Float"));
  }

  // Entries share their frames, and most share their whole stack.
  Site site_of(Plain frames) {
    std::span<const Plain> innermost_first = data_.items(frames);
    innermost_first = innermost_first.first(std::min(innermost_first.size(), limits::kFrames));
    uint64_t identity = 0;
    for (const Plain& frame : innermost_first) identity = mix(identity, frame.is_container() ? frame.container : 0);
    const auto [site, is_new] = sites_.try_emplace(identity, 0);
    for (auto frame = innermost_first.rbegin(); is_new && frame != innermost_first.rend(); ++frame)
      site->second = frame_under(site->second, *frame);
    return {0, site->second};
  }

  uint32_t frame_under(uint32_t caller, Plain frame) {
    const std::string_view file = slice(data_.find(frame, "filename").text(), 0, limits::kFrameText);
    const std::string_view function = slice(data_.find(frame, "name").text(), 0, limits::kFrameText);
    const auto line = static_cast<int>(data_.find(frame, "line").number());
    // With TORCH_NCCL_TRACE_CPP_STACK, C++ frames lie among Python's.
    if (!file.ends_with(".py") && !file.starts_with('<') && (contains(base_name(file), ".") || line == 0))
      return caller;
    if (frames_.size() == limits::kRecords) return caller;
    const auto [known, is_new] =
        frames_.try_emplace(hash_text(file, hash_text(function, mix(caller, line))), frames_.size() + 1);
    if (is_new) dump_.stacks.add_python(known->second, caller, text_id(file), text_id(function), line);
    return known->second;
  }

  uint32_t text_id(std::string_view text) {
    const auto [known, is_new] = texts_.try_emplace(text);
    if (is_new) known->second = dump_.stacks.add_text(text);
    return known->second;
  }

  const PlainData& data_;
  RankLists& lists_;
  Recording& dump_;
  std::unordered_map<uint64_t, uint32_t> group_indices_, sites_, frames_;
  std::unordered_map<std::string_view, uint32_t> texts_;
  std::unordered_map<std::string_view, std::optional<Operation>> operations_;
  std::tuple<uint32_t, uint64_t, int64_t> last_call_;
};

}  // namespace

std::shared_ptr<const std::vector<int>> RankLists::of(std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (const auto known = known_.find(text); known != known_.end()) return known->second;
  std::vector<int> ranks;
  for (std::string_view rest = slice(text, text.find_first_of(kDigits)); !rest.empty();) {
    const size_t end = rest.find_first_not_of(kDigits);
    ranks.push_back(parse_integer(slice(rest, 0, end)).value_or(limits::kRanks));
    if (ranks.back() >= limits::kRanks || ranks.size() > limits::kRanks)
      throw InputError(fmt::format("it lists a rank beyond {}, which is the limit", limits::kRanks - 1));
    rest = slice(rest, rest.find_first_of(kDigits, end));
  }
  return known_[std::string(text)] = ranks.empty() ? nullptr : std::make_shared<std::vector<int>>(std::move(ranks));
}

Recording read_dump(const std::string& path, std::string_view bytes, RankLists& lists) try {
  const PlainData data = bytes.starts_with('\x80') ? PlainData::from_pickle(bytes) : PlainData::from_json(bytes);
  if (data.find(data.root, "version").text().empty() ||
      (!data.find(data.root, "pg_config").is_container() && !data.find(data.root, "entries").is_container()))
    throw InputError("it has neither its version nor its groups and entries");
  Recording dump{.path = path, .rank = rank_in_name(base_name(path))};
  DumpReader(data, lists, dump).read();
  if (dump.world_size() != 0 && dump.rank >= dump.world_size())
    throw InputError(fmt::format("its name ends in {}, which is no rank of its {}", dump.rank, dump.world_size()));
  return dump;
} catch (const InputError& problem) {
  throw InputError(fmt::format("cannot read {} as a Flight Recorder dump: {}", path, problem.what()));
}

}  // namespace gputrace
