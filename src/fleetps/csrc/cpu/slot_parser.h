// One line of a slot file becomes one sample. A parser belongs to one thread at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace fleetps {

enum class SlotFormat { kMultiSlot, kSlotValue, kValueSlot, kLibsvm };

struct SlotSpec {
  std::string name;
  uint32_t width;  // Of a dense slot. 0 makes the slot sparse.
  std::optional<float> missing = {};  // A dense slot's values, in a line that has none.
  // The index of a sparse slot that takes the bits of this one's weights, as doubles, or -1.
  int weights = -1;
};

struct Sample {
  std::vector<uint64_t> ids;     // Slot by slot, in the declared order.
  std::vector<uint32_t> bounds;  // Sparse slot i has the ids from bounds[i] to bounds[i + 1].
  std::vector<float> dense;

  // Samples are reused, and would otherwise each grow to the longest line that they ever held.
  void resize_ids(size_t count) {
    if (ids.capacity() > 2 * count + 16) ids = std::vector<uint64_t>();
    ids.resize(count);
  }
};

// Thrown for a bad line. `fleetps/data/faults.py` has the words for each reason.
struct LineFault {
  const char* reason;
  int slot = -1;  // In the declared order, or -1 where no slot is to blame.
  std::string_view token = {};
  uint64_t count = 0;  // Of the values that a dense slot has.
};

class SlotParser {
 public:
  // The names must be distinct, and none empty.
  SlotParser(SlotFormat format, const std::vector<SlotSpec>& slots);

  // `line` is followed by "\n" and kTextPadding more bytes. Returns false if it is blank.
  // After a LineFault, `sample` holds nothing of use, and the parser can go on.
  bool parse(std::string_view line, Sample& sample);

  uint32_t sparse_slots() const { return sparse_slots_; }
  uint32_t dense_values() const { return dense_values_; }
  const std::vector<uint32_t>& dense_widths() const { return dense_widths_; }

 private:
  // All of a name of up to 16 bytes, so that most names compare without a loop.
  struct NameKey {
    uint64_t head, tail, size;
  };
  struct Slot {
    std::string name;
    NameKey key;
    uint32_t width;
    uint32_t place;  // Its index among the sparse slots, or where it starts in `Sample::dense`.
    uint32_t count;  // Of its values in the current line.
    std::optional<float> missing;
    int weights;
  };

  static NameKey key_of(std::string_view padded_name);
  size_t bucket_of(NameKey key) const;
  int find(std::string_view padded_name) const;
  void add(int slot, std::string_view value, Sample& sample);
  void parse_counted(const char* text, const char* end, Sample& sample);
  void parse_named(const char* text, const char* end, Sample& sample);
  void parse_libsvm(const char* text, const char* end, Sample& sample);
  void add_feature(int slot, std::string_view index, std::string_view value, Sample& sample);
  void finish(Sample& sample);

  SlotFormat format_;
  std::vector<Slot> slots_;
  std::vector<int> buckets_;  // Open addressing over `slots_`; -1 is empty.
  std::vector<uint32_t> dense_widths_;
  int others_ = -1;  // The slot named "*", which takes libsvm's undeclared features.
  uint32_t sparse_slots_ = 0, dense_values_ = 0;
  // The current line's ids as they came, and the sparse slot of each.
  std::vector<uint64_t> ids_;
  std::vector<uint32_t> owners_;
  size_t id_count_ = 0;
};

}  // namespace fleetps
