#include "cpu/slot_parser.h"

#include <locale.h>

#include <algorithm>
#include <charconv>
#include <cstdlib>

#include "cpu/words.h"

namespace fleetps {
namespace {

using Text = std::string_view;

bool is_gap(char c) { return c == ' ' || c == '\t'; }

const char* skip_gap(const char* text) {
  while (is_gap(*text)) ++text;
  return text;
}

Text between(const char* begin, const char* end) { return Text(begin, end - begin); }

// All of the token that starts at `begin`, to show in an error.
Text token_at(const char* begin, const char* line_end) {
  const char* end = begin;
  while (end < line_end && !is_gap(*end)) ++end;
  return between(begin, end);
}

// Whether a name has a quote, a separator or an unseen space at either end. Skipping it as
// undeclared would drop the values of the slot that was meant.
bool has_stray_mark(Text name) {
  const auto is_stray = [](char c) { return c == '"' || c == '\'' || c == ',' || c == ';'; };
  if (is_stray(name.front()) || is_stray(name.back())) return true;
  if (!((name.front() | name.back()) & 0x80)) return false;
  for (const Text space : {"\u00a0", "\u200b", "\u3000", "\ufeff"}) {
    if (name.size() < space.size()) continue;
    if (name.substr(0, space.size()) == space || name.substr(name.size() - space.size()) == space) {
      return true;
    }
  }
  return false;
}

// A negative int64 is the id of the same bits, as it is in a lookup.
bool read_id(Text text, uint64_t& id) {
  if (read_unsigned(text.begin(), text.end(), id)) return true;
  if (text.empty() || text[0] != '-' || !read_unsigned(text.begin() + 1, text.end(), id)) {
    return false;
  }
  const bool fits = id <= uint64_t{1} << 63;
  id = -id;
  return fits;
}

// Also takes what `from_chars` does not: a plus sign, and numbers that round to zero.
bool read_any_double(Text text, double& value) {
  if (text.empty() || text.find_first_not_of("0123456789+-.eE") != Text::npos) return false;
  static const locale_t plain = newlocale(LC_ALL_MASK, "C", nullptr);
  char* stop;
  value = strtod_l(text.begin(), &stop, plain);
  return stop == text.end();
}

bool read_double(Text text, double& value) {
#ifdef __cpp_lib_to_chars  // From GCC 11.
  const auto [stop, error] = std::from_chars(text.begin(), text.end(), value);
  if (error == std::errc() && stop == text.end()) return true;
#endif
  return read_any_double(text, value);
}

// Rounds by way of a double, as Python's `float` and then torch do. False unless it is finite.
bool read_float(Text text, float& value) {
  constexpr double kRoundsToInfinity = 0x1.ffffffp127;
  double wide;
  if (!read_double(text, wide) || !(__builtin_fabs(wide) < kRoundsToInfinity)) return false;
  value = static_cast<float>(wide);
  return true;
}

}  // namespace

SlotParser::SlotParser(SlotFormat format, const std::vector<SlotSpec>& slots) : format_(format) {
  size_t buckets = 64;
  while (buckets < 8 * slots.size()) buckets *= 2;
  buckets_.assign(buckets, -1);
  for (const auto& [name, width, missing, weights] : slots) {
    const std::string padded = name + std::string(kTextPadding, ' ');
    const NameKey key = key_of(Text(padded.data(), name.size()));
    size_t bucket = bucket_of(key);
    while (buckets_[bucket] >= 0) bucket = (bucket + 1) & (buckets - 1);
    buckets_[bucket] = slots_.size();
    if (name == "*" && !width) others_ = slots_.size();
    const uint32_t place = width ? dense_values_ : sparse_slots_++;
    slots_.push_back({name, key, width, place, 0, missing, weights});
    if (width) dense_widths_.push_back(width);
    dense_values_ += width;
  }
}

inline SlotParser::NameKey SlotParser::key_of(Text name) {
  const uint64_t head = load_word(name.data());
  if (name.size() <= 8) return {head << (64 - 8 * name.size()), 0, name.size()};
  return {head, load_word(name.end() - 8), name.size()};
}

inline size_t SlotParser::bucket_of(NameKey key) const {
  const uint64_t folded = key.head + key.tail * 0xbf58476d1ce4e5b9;
  return folded * 0x9e3779b97f4a7c15 >> (__builtin_clzll(buckets_.size()) + 1);
}

inline int SlotParser::find(Text name) const {
  const NameKey key = key_of(name);
  for (size_t bucket = bucket_of(key);; bucket = (bucket + 1) & (buckets_.size() - 1)) {
    const int index = buckets_[bucket];
    if (index < 0) return -1;
    const Slot& slot = slots_[index];
    if (slot.key.head == key.head && slot.key.tail == key.tail && slot.key.size == key.size &&
        (key.size <= 16 || slot.name == name)) {
      return index;
    }
  }
}

[[gnu::always_inline]] inline void SlotParser::add(int index, Text value, Sample& sample) {
  Slot& slot = slots_[index];
  if (slot.width == 0) {
    uint64_t id;
    if (!read_id(value, id)) throw LineFault{"id", index, value};
    ids_[id_count_] = id;
    owners_[id_count_++] = slot.place;
  } else {
    float number;
    if (!read_float(value, number)) throw LineFault{"number", index, value};
    if (slot.count < slot.width) sample.dense[slot.place + slot.count] = number;
  }
  ++slot.count;
}

void SlotParser::parse_counted(const char* text, const char* end, Sample& sample) {
  const auto next = [&](int slot) {
    if (text >= end) throw LineFault{"ended", slot};
    const char *begin = text, *stop = field_end(text);
    if (stop < end && !is_gap(*stop)) throw LineFault{"token", slot, token_at(begin, end)};
    text = skip_gap(stop);
    return between(begin, stop);
  };
  for (int slot = 0; slot < static_cast<int>(slots_.size()); ++slot) {
    const Text word = next(slot);
    uint64_t count;
    if (!read_unsigned(word.begin(), word.end(), count)) throw LineFault{"count", slot, word};
    const uint32_t width = slots_[slot].width;
    if (width && count && count != width) throw LineFault{"width", slot, {}, count};
    while (count--) add(slot, next(slot), sample);
  }
  if (text < end) {
    throw LineFault{"extra", static_cast<int>(slots_.size()) - 1, token_at(text, end)};
  }
}

void SlotParser::parse_named(const char* text, const char* end, Sample& sample) {
  const bool name_first = format_ == SlotFormat::kSlotValue;
  while (text < end) {
    const char* colon = field_end(text);
    if (*colon != ':') throw LineFault{"token", -1, token_at(text, end)};
    const char* stop = field_end(colon + 1);
    const Text left = between(text, colon), right = between(colon + 1, stop);
    const Text name = name_first ? left : right;
    const int slot = name.empty() ? -1 : find(name);
    // A second colon is an error even in an undeclared slot: it may hide a declared one.
    if (name.empty() || (stop < end && !is_gap(*stop))) {
      throw LineFault{"token", slot, token_at(text, end)};
    }
    if (slot >= 0) {
      add(slot, name_first ? right : left, sample);
    } else if (has_stray_mark(name)) {
      throw LineFault{"name", -1, name};
    }
    text = skip_gap(stop);
  }
}

// `value` is the feature's weight, and is empty if the line gives none.
void SlotParser::add_feature(int index, Text id, Text value, Sample& sample) {
  if (slots_[index].width) return add(index, value.empty() ? id : value, sample);
  float weight = 1;
  if (!value.empty() && !read_float(value, weight)) throw LineFault{"number", index, value};
  if (const int weights = slots_[index].weights; weights >= 0) {
    const double wide = weight;
    std::memcpy(&ids_[id_count_], &wide, sizeof wide);
    owners_[id_count_++] = slots_[weights].place;
    ++slots_[weights].count;
  } else if (weight == 0) {
    return;
  } else if (weight != 1) {
    throw LineFault{"weight", index, value};
  }
  add(index, id, sample);
}

// The labels, with commas between them, and then `index:value` or libffm's `field:index:value`.
void SlotParser::parse_libsvm(const char* text, const char* end, Sample& sample) {
  const char* stop = field_end(text);
  if (stop < end && !is_gap(*stop)) throw LineFault{"label", 0, token_at(text, end)};
  for (const char* comma = text; comma < stop; text = comma + 1) {
    comma = std::find(text, stop, ',');
    add_feature(0, between(text, comma), {}, sample);
  }
  for (text = skip_gap(stop); text < end && *text != '#'; text = skip_gap(stop)) {
    Text parts[3];
    int count = 0;
    const char* begin = text;
    do {
      stop = field_end(begin);
      parts[count++] = between(begin, stop);
      if (begin == stop) throw LineFault{"token", -1, token_at(text, end)};
      begin = stop + 1;
    } while (*stop == ':' && count < 3);
    if (count < 2 || (stop < end && !is_gap(*stop))) {
      throw LineFault{"token", -1, token_at(text, end)};
    }
    // The label's slot takes no feature, whatever its name.
    if (const int slot = find(parts[0]); slot > 0) {
      add_feature(slot, parts[1], parts[2], sample);
    } else if (has_stray_mark(parts[0])) {
      throw LineFault{"name", -1, parts[0]};
    } else if (others_ > 0 && parts[0] != "qid") {
      add_feature(others_, parts[count - 2], parts[count - 1], sample);
    }
  }
}

// A counting sort by slot, which keeps each slot's ids in the order of the line.
void SlotParser::finish(Sample& sample) {
  sample.bounds.resize(sparse_slots_ + 1);
  uint32_t* const cursors = sample.bounds.data() + 1;
  uint32_t start = 0;
  for (const Slot& slot : slots_) {
    if (slot.width == 0) {
      cursors[slot.place] = start;
      start += slot.count;
    } else if (slot.count == 0 && slot.missing) {
      std::fill_n(&sample.dense[slot.place], slot.width, *slot.missing);
    } else if (slot.count != slot.width) {
      throw LineFault{"width", static_cast<int>(&slot - slots_.data()), {}, slot.count};
    }
  }
  sample.resize_ids(id_count_);
  uint64_t* const sorted = sample.ids.data();
  for (size_t i = 0, n = id_count_; i < n; ++i) sorted[cursors[owners_[i]]++] = ids_[i];
}

bool SlotParser::parse(Text line, Sample& sample) {
  const char *text = line.begin(), *end = line.end();
  // On any line, since joining files leaves their byte order marks in the middle.
  while (std::memcmp(text, "\xef\xbb\xbf", 3) == 0) text += 3;
  while (end > text && (end[-1] == '\r' || is_gap(end[-1]))) --end;
  text = skip_gap(text);
  const bool is_libsvm = format_ == SlotFormat::kLibsvm;
  if (text >= end || (is_libsvm && *text == '#')) return false;

  // An id takes two characters or more, and may bring a weight along.
  if (const size_t most_ids = line.size() / (is_libsvm ? 1 : 2) + 2; ids_.size() < most_ids) {
    ids_.resize(most_ids);
    owners_.resize(most_ids);
  }
  id_count_ = 0;
  for (Slot& slot : slots_) slot.count = 0;
  sample.dense.resize(dense_values_);
  if (format_ == SlotFormat::kMultiSlot) {
    parse_counted(text, end, sample);
  } else if (is_libsvm) {
    parse_libsvm(text, end, sample);
  } else {
    parse_named(text, end, sample);
  }
  finish(sample);
  return true;
}

}  // namespace fleetps
