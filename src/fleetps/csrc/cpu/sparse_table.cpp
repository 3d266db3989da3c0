#include "cpu/sparse_table.h"

#include <algorithm>
#include <cstring>

#include "cpu/dispatch.h"
#include "cpu/update.h"

namespace fleetps {
namespace {

constexpr int64_t kAhead = 16;      // Ids between a prefetch and its use.
constexpr int64_t kLineFloats = 16;
constexpr int64_t kPrefetchFloats = 256;  // Past this, the processor has seen the stream itself.

void prefetch_floats(const float* start, int64_t n) {
  n = std::min(n, kPrefetchFloats);
  for (int64_t i = 0; i < n; i += kLineFloats) prefetch_line(start + i);
  if (n % kLineFloats) prefetch_line(start + n - 1);  // Other rows start on a line.
}

}  // namespace

std::vector<uint32_t> SparseTable::find_or_create(const uint64_t* ids, int64_t n) {
  std::vector<uint32_t> numbers(n);
  for (int64_t i = 0; i < n; ++i) {
    if (i + kAhead < n) index_.prefetch(ids[i + kAhead]);
    const auto create = [&] {
      const uint32_t number = rows_.allocate(ids[i]);
      if (initializer_.scale != 0) initializer_.fill(ids[i], rows_.row(number), dim_);
      return number + 1;
    };
    numbers[i] = index_.find_or_insert(ids[i], create) - 1;
  }
  return numbers;
}

void SparseTable::read(const uint64_t* ids, int64_t n, int column, bool unknown_as_zeros,
                       float* out) const {
  std::vector<const float*> found(n);
  if (column < rows_.columns()) {
    for (int64_t i = 0; i < n; ++i) {
      if (i + kAhead < n) index_.prefetch(ids[i + kAhead]);
      if (const uint32_t value = index_.find(ids[i])) {
        found[i] = rows_.row(value - 1) + column * dim_;
      }
    }
  }
  dispatch_dim(dim_, [=, found = found.data()](auto dim) {
    for (int64_t i = 0; i < n; ++i) {
      if (i + kAhead < n && found[i + kAhead]) prefetch_floats(found[i + kAhead], dim);
      if (found[i]) {
        std::memcpy(out + i * dim, found[i], dim * sizeof(float));
      } else if (unknown_as_zeros || column > 0) {
        std::memset(out + i * dim, 0, dim * sizeof(float));
      } else {
        initializer_.fill(ids[i], out + i * dim, dim);
      }
    }
  });
}

void SparseTable::write(const uint64_t* ids, int64_t n, int column, const float* values) {
  reserve(column);
  for (const uint32_t number : find_or_create(ids, n)) {
    std::copy_n(values, dim_, rows_.row(number) + column * dim_);
    values += dim_;
    // A row that is given optimizer state is past its first update.
    if (column > 0 && rows_.header(number).updates == 0) rows_.header(number).updates = 1;
  }
}

std::optional<uint64_t> SparseTable::push(const Settings& settings, const uint64_t* ids, int64_t n,
                                          const float* gradients) {
  reserve(slots_of(settings));
  const std::vector<uint32_t> numbers = find_or_create(ids, n);
  return with_rule(settings, ++step, true, [&](auto rule) {
    return dispatch_dim(dim_, [=, numbers = numbers.data()](auto dim) {
      std::optional<uint64_t> overflowed;
      const int64_t row_floats = (1 + decltype(rule)::kSlots) * dim;
      for (int64_t i = 0; i < n; ++i) {
        if (i + kAhead < n) {
          prefetch_floats(rows_.row(numbers[i + kAhead]), row_floats);
          prefetch_line(&rows_.header(numbers[i + kAhead]));
        }
        RowHeader& header = rows_.header(numbers[i]);
        const bool first = header.updates == 0;
        if (update_run(rule, rows_.row(numbers[i]), dim, gradients + i * dim, dim, first)) {
          overflowed = ids[i];
        }
        header.last_step = static_cast<uint32_t>(step);
        if (header.updates < RowHeader::kMaxUpdates) ++header.updates;
      }
      return overflowed;
    });
  });
}

int64_t SparseTable::erase(const uint64_t* ids, int64_t n) {
  int64_t erased = 0;
  for (int64_t i = 0; i < n; ++i) {
    if (const uint32_t value = index_.erase(ids[i])) {
      rows_.release(value - 1);
      ++erased;
    }
  }
  return erased;
}

std::vector<uint64_t> SparseTable::scan(int64_t first, int64_t last) const {
  std::vector<uint64_t> ids;
  for (int64_t number = std::max<int64_t>(first, 0); number < std::min(last, end()); ++number) {
    if (rows_.header(number).live) ids.push_back(rows_.header(number).id);
  }
  return ids;
}

}  // namespace fleetps
