#include "shim/python/process_groups.hpp"

#include "shim/python/objects.hpp"
#include "shim/recording/definitions.hpp"
#include "tracer/format/hash.hpp"
#include "tracer/format/names.hpp"

namespace gputrace::shim {
namespace {

constexpr uint32_t kMostGroups = 1024;

struct Groups {
  WordMap<wire::Id, size_t{2} * kMostGroups> by_object;
  uint32_t count;
};
PER_TRACE(Groups, groups);

// Only for the exact native type, since a subclass could compute group_desc in Python.
wire::Id description_of(PyObject* group) {
  if (type_name(group) != "torch._C._distributed_c10d.ProcessGroup") return 0;
  const Reference description(python.plain_attribute(group, Reference(python.make_string("group_desc"))));
  return text_id(python_text<64>(description).view());
}

// `ranks` has the group's ranks as its keys.
wire::Id define_group(PyObject* group, std::string_view key, PyObject* ranks) {
  wire::ProcessGroup record{.ticks = ticks(), .key = text_id(key), .description = description_of(group)};
  int32_t listed[wire::kListedRanks];
  for_all_items(ranks, [&](PyObject* rank, PyObject*) {
    if (record.size < std::size(listed)) listed[record.size] = static_cast<int32_t>(integer_of(rank));
    record.digest = mix(record.digest, integer_of(rank));
    return ++record.size != 0;
  });
  return session.writer.try_define(record, bytes_of(listed, std::min<size_t>(record.size, std::size(listed))));
}

}  // namespace

void note_process_groups(wire::Site site) {
  const Reference all_ranks = module_variable(kGroupsModule, "_pg_group_ranks");
  if (!is_a(all_ranks, Family::kDict) || groups.count >= kMostGroups) return;
  const NoCollection no_collection;
  wire::Id newest = 0;
  for_all_items(module_variable(kGroupsModule, "_pg_names"), [&](PyObject* group, PyObject* name) {
    const auto key = python_text<64>(name);
    const uint64_t identity = hash_text(key.view(), word(group));
    if (groups.by_object.find(identity) != 0) return true;
    // By identity, since a look-up would call the group's __hash__.
    for_all_items(all_ranks, [&](PyObject* other, PyObject* ranks) {
      if (other != group) return true;
      ++groups.count;
      groups.by_object.set(identity, newest = define_group(group, key.view(), ranks));
      return false;
    });
    return groups.count < kMostGroups;
  });
  auto* record = session.writer.find<wire::ProcessGroup>(newest);
  if (record != nullptr) record->site = site;
}

}  // namespace gputrace::shim
