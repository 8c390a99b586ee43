// Finding a trace's definitions by their ids.
#include <fmt/core.h>

#include <algorithm>

#include "tracer/reader/limits.hpp"
#include "tracer/reader/trace.hpp"

namespace gputrace {
namespace {

const wire::Definition* record_at(std::span<const char> bytes, size_t offset) {
  if (offset + sizeof(wire::Definition) > bytes.size()) return nullptr;
  const auto* record = reinterpret_cast<const wire::Definition*>(&bytes[offset]);
  return record->size >= sizeof *record && record->size <= bytes.size() - offset ? record : nullptr;
}

// Calls visit(offset, record). False if it met a damaged record.
template <class Visit>
bool for_each_record(std::span<const char> bytes, Visit visit) {
  for (size_t offset = sizeof(wire::Definition); offset + sizeof(wire::Definition) <= bytes.size();) {
    const wire::Definition* record = record_at(bytes, offset);
    if (record == nullptr) return false;
    const size_t size = record->size;
    visit(offset, *record);
    offset += wire::align8(size);
  }
  return true;
}

}  // namespace

const wire::Definition* Trace::definition_at(wire::Id id) const {
  if (!wire::is_late(id)) return id != 0 ? record_at(definitions, id * size_t{8}) : nullptr;
  const auto late = late_offsets_.find(id);
  return late != late_offsets_.end() ? record_at(definitions, late->second) : nullptr;
}

bool Trace::for_each_definition(const std::function<void(wire::Id, wire::Type, std::span<char>)>& visit) {
  const auto visit_at = [&](wire::Id id, size_t offset) {
    const wire::Definition* record = record_at(definitions, offset);
    if (record == nullptr || record->type == wire::Type::kLate) return;
    visit(id, record->type, {&definitions[offset] + sizeof *record, record->size - sizeof *record});
  };
  const bool sound = for_each_record(definitions, [&](size_t offset, auto&) { visit_at(offset / 8, offset); });
  for (const auto& [id, offset] : late_offsets_) visit_at(id, offset);
  return sound;
}

// Moves late definitions from the ring to the definitions region, as if the writer had had room for them there.
void Trace::move_late_definitions() {
  std::erase_if(collectives, [&](const Event* event) {
    if (event->kind != wire::Kind::kDefinition) return false;
    const std::string_view payload(reinterpret_cast<const char*>(event + 1), event->size - sizeof *event);
    const wire::Definition head = wire::definition_of<wire::Late>(payload.size() - sizeof(wire::Late));
    definitions.resize(std::max(wire::align8(definitions.size()), sizeof head));
    definitions.insert(definitions.end(), reinterpret_cast<const char*>(&head),
                       reinterpret_cast<const char*>(&head + 1));
    definitions.insert(definitions.end(), payload.begin(), payload.end());
    return true;
  });
}

void Trace::index_definitions() {
  listed_.clear();
  frame_ids_.clear();
  late_offsets_.clear();
  const auto add = [&](wire::Id id, wire::Type type) {
    if (type == wire::Type::kNativeFrame || type == wire::Type::kPythonFrame)
      frame_ids_.push_back(id);
    else if (type != wire::Type::kText && type != wire::Type::kPadding)
      listed_.emplace_back(type, id);
    if (listed_.size() > limits::kRecords)
      throw InputError(fmt::format("{} holds more than {} definitions, which is the limit", path, limits::kRecords));
  };
  const bool sound = for_each_record(definitions, [&](size_t offset, const wire::Definition& record) {
    if (record.type != wire::Type::kLate) return add(offset / 8, record.type);
    const auto late = find<wire::Late>(offset / 8);
    const bool is_whole = late && record.grown_size == 0 && record_at(late->tail, 0) != nullptr;
    if (is_whole && wire::is_late(late->late_id)) late_offsets_[late->late_id] = late->tail.data() - definitions.data();
  });
  for (const auto& [id, offset] : late_offsets_) add(id, record_at(definitions, offset)->type);
  damaged |= !sound && missing_bytes == 0;
  for (const auto& names : all<wire::ApiNames>()) api_names_ = names.tail;
  api_name_starts_.assign(1, 0);
  for (size_t end = 0; (end = api_names_.find('\0', end) + 1) != 0 && api_name_starts_.size() <= UINT16_MAX;)
    api_name_starts_.push_back(end);
}

// The writer has used communicators' records again. This puts them back in the order of their creation, and clears
// what refers to a record from before its present communicator was made.
void Trace::reorder_communicators() {
  std::vector<Defined<wire::Communicator>> records = all<wire::Communicator>();

  std::vector<wire::Id> places(records.size());
  std::ranges::transform(records, places.begin(), &Defined<wire::Communicator>::id);
  std::ranges::stable_sort(records, {}, &wire::Communicator::ticks);
  std::map<wire::Id, size_t> age_of;
  for (size_t age = 0; age < records.size(); ++age) age_of[records[age].id] = age;

  const auto renumber = [&](const wire::Id& id, uint64_t ticks) {
    const auto age = age_of.find(id);
    const bool is_present = age != age_of.end() && records[age->second].ticks <= ticks;
    const_cast<wire::Id&>(id) = is_present ? places[age->second] : 0;
  };
  const auto renumber_in = [&](const Event* event) {
    if (event == nullptr || !event->has_communicator()) return;
    const auto& ids = event->payload<wire::CommunicatorCall>();
    renumber(ids.communicator, event->begin);
    if (event->kind == wire::Kind::kCreateCommunicator) renumber(ids.parent, event->begin);
  };
  std::ranges::for_each(collectives, renumber_in);
  for (const auto& kept : all<wire::KeptEvent>()) renumber_in(event_in(kept.tail));

  std::vector<std::string> bodies;
  for (auto& record : records) {
    renumber(record.parent, record.ticks);
    const wire::Communicator& fields = record;
    bodies.emplace_back(reinterpret_cast<const char*>(&fields), sizeof fields).append(record.tail);
  }
  for (size_t age = 0; age < bodies.size(); ++age) {
    const wire::Definition* place = definition_at(places[age]);
    bodies[age].copy(const_cast<char*>(reinterpret_cast<const char*>(place + 1)), place->size - sizeof *place);
  }
}

std::string_view Trace::text(wire::Id id) const {
  const auto record = find<wire::Text>(id);
  return record ? record->tail : "";
}

std::string_view Trace::api_name(const Event& event) const {
  std::string_view rest = event.api < api_name_starts_.size() ? slice(api_names_, api_name_starts_[event.api]) : "";
  const std::string_view name = take_until(rest, '\0');
  return name.empty() ? "unknown call" : name;
}

}  // namespace gputrace
