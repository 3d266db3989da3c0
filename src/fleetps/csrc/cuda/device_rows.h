// `RowStore`, in chunks of a GPU's memory. `cpu/row_store.h` has the members' contracts.
//
// Arguments are the host's, and each call has finished when it returns. The host turns numbers
// into addresses, so the device holds nothing but rows. Only `grow`, `widen` and `reserve`
// allocate. The rows of one `update` or `write` must be distinct, or some changes may be lost.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "cpu/directory.h"
#include "cuda/device.h"
#include "row_format.h"

namespace fleetps::cuda {

class DeviceRows {
 public:
  using Numbers = std::vector<uint32_t>;

  DeviceRows(RowFormat format, Initializer initializer, std::shared_ptr<Device> device);

  const RowFormat& format() const { return format_; }

  // The least that so many rows take of the device, and what this table has taken.
  static int64_t bytes_for(int64_t rows, RowFormat format);
  int64_t bytes() const;

  // Gives each empty table the memory for its number of rows, or throws std::bad_alloc and changes
  // nothing. It hands out the chunks of the `replaced` tables first, which keep them too. So no row
  // may be added to the new tables until the replaced ones are out of use.
  static void reserve(const std::vector<std::pair<DeviceRows*, int64_t>>& tables,
                      const std::vector<const DeviceRows*>& replaced);

  int64_t grow();
  void widen(RowFormat wider, int64_t rows);
  void start(const Placed& placed, const uint64_t* ids);
  void read_weights(const Numbers& numbers, const uint64_t* ids, float* out) const;
  void read(const Numbers& numbers, int64_t offset, int64_t count, float* out) const;
  void write(const Numbers& numbers, int64_t offset, int64_t count, const float* values);
  int64_t update(const Settings& settings, int64_t step, const Numbers& numbers,
                 const uint64_t* ids, const uint8_t* is_first, const float* gradients);

 private:
  float* row(uint32_t number) const;

  // Calls `f(first, list)` for each piece whose `count` floats a row fit the device's buffers.
  // `f` must wait for the device.
  template <class F>
  void in_pieces(const Numbers& numbers, int64_t count, F f) const;
  void pull(const Numbers& numbers, int64_t offset, int64_t count, const uint64_t* ids,
            float* out) const;

  RowFormat format_;
  Initializer initializer_;
  std::shared_ptr<Device> device_;
  int64_t chunk_rows_;
  int64_t promised_ = 0;  // What `grow` last returned. Widening must keep room for that many.
  std::vector<Memory> chunks_;  // Those past the promised rows are spare.
};

}  // namespace fleetps::cuda
