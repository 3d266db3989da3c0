// The rows that `max_rows` drops next from a table on disk, in the order of `Directory::trim`.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

namespace fleetps {

class OldestRows {
 public:
  struct Row {
    uint64_t id;
    uint32_t last_step;
  };

  int64_t bytes() const { return rows_.capacity() * sizeof(Row); }
  bool is_empty() const { return rows_.empty(); }
  void clear() { rows_ = std::vector<Row>(); }

  // Finds the `count` oldest rows, in room for half as many again. `for_each(offer)` must call
  // `offer(last_step, id_of)` for every row, where `id_of()` gives its id.
  template <class ForEach>
  void find(uint32_t step, size_t count, ForEach for_each) {
    const auto goes_first = [step](const Row& a, const Row& b) {
      return std::pair(step - b.last_step, a.id) < std::pair(step - a.last_step, b.id);
    };
    const auto keep_oldest = [&] {
      std::nth_element(rows_.begin(), rows_.begin() + count - 1, rows_.end(), goes_first);
      rows_.resize(count);
    };
    clear();
    rows_.reserve(count + count / 2 + 1);
    Row last{UINT64_MAX, step};
    for_each([&](uint32_t last_step, auto id_of) {
      if (step - last_step < step - last.last_step) return;
      if (const Row row{id_of(), last_step}; !goes_first(last, row)) rows_.push_back(row);
      if (rows_.size() == rows_.capacity()) keep_oldest(), last = rows_.back();
    });
    if (rows_.size() > count) keep_oldest();
    std::sort(rows_.rbegin(), rows_.rend(), goes_first);
  }

  // The next rows, some of which may have changed or gone since they were found.
  std::vector<Row> take(size_t most) {
    const size_t n = std::min(most, rows_.size());
    std::vector<Row> taken(rows_.rbegin(), rows_.rbegin() + n);
    rows_.resize(rows_.size() - n);
    return taken;
  }

  // Rows that are written later in this step tie with those of this step, so these cannot be kept.
  void drop_rows_of(uint32_t step) {
    const auto is_older = [step](const Row& row) { return row.last_step != step; };
    rows_.erase(rows_.begin(), std::find_if(rows_.begin(), rows_.end(), is_older));
  }

 private:
  std::vector<Row> rows_;  // The oldest comes last.
};

}  // namespace fleetps
