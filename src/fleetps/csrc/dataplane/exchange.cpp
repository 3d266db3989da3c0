#include "dataplane/exchange.h"

#include <algorithm>
#include <cmath>

#include "cpu/rows.h"

namespace fleetps {
namespace {

constexpr int64_t kMaxReplyFloats = 16 << 20, kMaxArrayFloats = kMaxArrayBytes / sizeof(float);
constexpr uint64_t kMaxParts = 1 << 10;  // In one list of a push or a pull.

template <class Map, class Key>
auto& find_or_decline(Map& map, const Key& key) {
  const auto found = map.find(key);
  decline_unless(found != map.end());
  return found->second;
}

uint64_t few(uint64_t parts) {
  decline_unless(parts <= kMaxParts);
  return parts;
}

template <class Parts>
void add_once(Parts& parts, const typename Parts::value_type& part) {
  for (const auto& other : parts) decline_unless(other.table != part.table);
  parts.push_back(part);
}

double global_step(double value) {
  decline_unless(0 <= value && value <= 0x1p53);
  return value;
}

Rule rule_named(std::string_view text) {
#define X(name) \
  if (text == #name) return Rule::name;
  FOR_EACH_RULE(X)
#undef X
  throw Declined{};
}

void read_setting(MsgpackReader& reader, Settings& settings) {
  const std::string_view key = reader.text();
#define X(name, typical) \
  if (key == #name) return decline_unless(std::isfinite(settings.name = reader.number()));
  FOR_EACH_NUMBER(X)
#undef X
  decline_unless(key != "is_dense");  // Each part of a push says that for itself.
#define X(name) \
  if (key == #name) return void(settings.name = reader.flag());
  FOR_EACH_FLAG(X)
#undef X
  throw Declined{};
}

}  // namespace

Exchange::Exchange(const Message& sent, const Blocks& blocks, int64_t epoch,
                   std::map<int64_t, LentShard>& shards)
    : message(sent), reader(message, blocks) {
  reader.list_of(11);
  decline_unless(reader.text() == "Envelope");
  worker = reader.count();
  const std::string_view incarnation = reader.bytes();
  shard = &find_or_decline(shards, shard_number = reader.count());
  session = &find_or_decline(shard->sessions, worker);
  decline_unless(reader.count() == epoch);
  decline_unless(incarnation == session->incarnation && message.peer == session->peer);
  seq = reader.count(), previous = reader.count(), acked = reader.count();
  const uint64_t fields = reader.list();
  const std::string_view kind = reader.text();
  decline_unless((kind == "Lookup" && fields == 3) || (kind == "Step" && fields == 6));
  read_pull();
  if (kind == "Lookup") {
    may_bypass = reader.flag();
  } else {
    read_push();
    read_stamp();
    lookups = reader.count();
    read_stats();
  }
  is_rounded = reader.flag();
  read_skipped();
  decline_unless(reader.rest().empty());
}

void Exchange::read_pull() {
  int64_t floats = 0;
  const auto add_array = [&](int64_t size) {
    decline_unless(size <= kMaxArrayFloats && (floats += size) <= kMaxReplyFloats);
  };
  reader.list_of(3);
  for (uint64_t n = few(reader.list()); n > 0; --n) {
    add_once(dense_pulls, read_dense_key());
    add_array(dense_pulls.back().table->size);
  }
  for (uint64_t n = few(reader.list()); n > 0; --n) {
    RowPull& pull = row_pulls.emplace_back();
    reader.list_of(5);
    read_tables(pull);
    read_ids(pull);
    add_array(pull.floats);
    pull.unknown_as_zeros = reader.flag();
    const int64_t column = reader.count();
    decline_unless(column <= kMaxSlots);
    pull.column = column;
  }
  reader.list_of(0);  // Only a geo worker asks for changes.
}

void Exchange::read_push() {
  reader.list_of(3);
  std::vector<Settings> groups(few(reader.list()));
  for (Settings& settings : groups) settings = read_settings();
  // Returns null if the values are changes to add.
  const auto read_group = [&]() -> const Settings* {
    if (reader.nil()) return nullptr;
    const uint64_t group = reader.count();
    decline_unless(group < groups.size());
    return &groups[group];
  };
  Settings adding{};
  adding.rule = Rule::add;
  for (uint64_t n = few(reader.list()); n > 0; --n) {
    reader.list_of(4);
    const DensePull where = read_dense_key();
    const Settings* group = read_group();
    const std::string_view flags = reader.bytes();
    decline_unless(flags.size() == where.table->moved.size());
    decline_unless(std::all_of(flags.begin(), flags.end(), [](uint8_t flag) { return flag <= 1; }));
    const float* values = read_gradients(where.table->count_flagged(flags));
    add_once(dense_pushes, {where, group ? *group : adding, flags, values});
  }
  for (uint64_t n = few(reader.list()); n > 0; --n) {
    RowPush& push = row_pushes.emplace_back();
    reader.list_of(6);
    read_tables(push);
    const Settings* group = read_group();
    read_ids(push);
    push.values = read_gradients(push.floats);
    push.settings = group ? *group : adding;
    push.settings.is_dense = reader.flag() && group;
  }
}

void Exchange::read_stamp() {
  reader.list_of(7);
  policy = &find_or_decline(shard->policies, optimizer = reader.text());
  weight = global_step(reader.number()), seen = global_step(reader.number());
  clock = reader.count();
  decline_unless(clock < int64_t{1} << 61);
  reader.integer();  // Only a staleness bound uses `needs_floor`.
  looks_ahead = reader.flag();
  if (!reader.nil()) position = reader.bytes();
}

void Exchange::read_stats() {
  if (reader.nil()) return;
  const std::string_view start = reader.rest();
  reader.list_of(8);
  reader.count();
  for (int field = 0; field < 6; ++field) reader.number();
  if (!reader.nil()) reader.number();
  stats = start.substr(0, start.size() - reader.rest().size());
}

void Exchange::read_skipped() {
  skipped = reader.rest();  // It is the last field.
  for (uint64_t n = reader.map(); n > 0; --n) reader.count(), reader.count();
}

Settings Exchange::read_settings() {
  Settings settings{};
  reader.list_of(2);
  settings.rule = rule_named(reader.text());
  for (uint64_t n = reader.map(); n > 0; --n) read_setting(reader, settings);
  return settings;
}

DensePull Exchange::read_dense_key() {
  const std::string_view key = reader.text();
  return {key, &find_or_decline(shard->dense, key)};
}

// Reads `keys` and `counts`.
void Exchange::read_tables(RowParts& parts) {
  const uint64_t count = reader.list(), part_number = ++shard->parts_read;
  decline_unless(0 < count && count <= shard->sparse.size());
  std::vector<const LentSparse*> tables;
  tables.reserve(count), parts.keys.reserve(count);
  while (tables.size() < count) {
    LentSparse& table = find_or_decline(shard->sparse, parts.keys.emplace_back(reader.text()));
    decline_unless(std::exchange(table.seen_in, part_number) != part_number);
    tables.push_back(&table);
  }
  const auto add = [&](auto& to, auto* table) {
    const int64_t ids = reader.count();
    decline_unless(ids <= kMaxArrayFloats);
    to.reserve(count), to.push_back({table, parts.id_count, ids, parts.floats});
    parts.id_count += ids, parts.floats += to.back().floats();
  };
  reader.list_of(count);
  for (const LentSparse* table : tables) {
    table->tiered ? add(parts.tiered, table->tiered) : add(parts.in_ram, table->in_ram);
  }
}

void Exchange::read_ids(RowParts& parts) {
  const Items<uint64_t> ids = reader.ids();
  decline_unless(ids.size == parts.id_count);
  parts.ids = ids.data;
}

const float* Exchange::read_gradients(int64_t count) {
  const Items<float> values = reader.floats();
  decline_unless(values.size == count && finite_prefix(values.data, count) == count);
  return values.data;
}

}  // namespace fleetps
