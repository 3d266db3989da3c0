#include "cuda/device_rows.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <new>
#include <stdexcept>

namespace fleetps::cuda {
namespace {

constexpr int64_t kMinChunkRows = 8;  // Less than one row of a chunk goes unused.
constexpr int64_t kMaxBlockBytes = 64 << 20;

// Mostly one page: a GPU's memory is taken when it is allocated, not when it is touched.
int64_t chunk_bytes(RowFormat format) {
  return Device::in_whole_pages(kMinChunkRows * format.bytes());
}

int64_t chunk_rows(RowFormat format) { return chunk_bytes(format) / format.bytes(); }

int64_t chunks_for(int64_t rows, RowFormat format) {
  return (rows + chunk_rows(format) - 1) / chunk_rows(format);
}

int64_t most_in_a_block(RowFormat format) { return kMaxBlockBytes / chunk_bytes(format); }

// Adds chunks until there are `count`. They are cut from blocks, since each allocation is slow. A
// block is freed with the last of its chunks.
void extend(std::vector<Memory>& chunks, int64_t count, RowFormat format, Device& device) {
  while (static_cast<int64_t>(chunks.size()) < count) {
    const int64_t n = std::min<int64_t>(count - chunks.size(), most_in_a_block(format));
    const Memory block = device.allocate(n * chunk_bytes(format));
    for (int64_t i = 0; i < n; ++i) {
      chunks.emplace_back(block, static_cast<char*>(block.get()) + i * chunk_bytes(format));
    }
  }
}

float* address(const std::vector<Memory>& chunks, uint32_t rows, int64_t width, uint32_t number) {
  return static_cast<float*>(chunks[number / rows].get()) + number % rows * width;
}

}  // namespace

DeviceRows::DeviceRows(RowFormat format, Initializer initializer, std::shared_ptr<Device> device)
    : format_(format), initializer_(initializer), device_(std::move(device)) {
  if (format.is_narrow()) throw std::invalid_argument("a GPU holds only float32 rows");
  if (!device_) throw std::invalid_argument("the rows need a device");
  chunk_rows_ = chunk_rows(format_);
}

int64_t DeviceRows::bytes_for(int64_t rows, RowFormat format) {
  return chunks_for(rows, format) * chunk_bytes(format);
}

int64_t DeviceRows::bytes() const { return chunks_.size() * chunk_bytes(format_); }

void DeviceRows::reserve(const std::vector<std::pair<DeviceRows*, int64_t>>& tables,
                         const std::vector<const DeviceRows*>& replaced) {
  std::map<int64_t, std::vector<Memory>> reusable;  // By the size of a chunk.
  for (const DeviceRows* old : replaced) {
    std::vector<Memory>& same_size = reusable[chunk_bytes(old->format_)];
    same_size.insert(same_size.end(), old->chunks_.begin(), old->chunks_.end());
  }
  std::vector<std::vector<Memory>> found;
  for (const auto& [table, rows] : tables) {
    if (!table->chunks_.empty()) throw std::invalid_argument("the table is not empty");
    std::vector<Memory>& same_size = reusable[chunk_bytes(table->format_)];
    const int64_t count = chunks_for(rows, table->format_);
    const auto first = same_size.end() - std::min<int64_t>(count, same_size.size());
    found.emplace_back(first, same_size.end());
    same_size.erase(first, same_size.end());
    const Device::Lock lock(*table->device_);
    extend(found.back(), count, table->format_, *table->device_);
  }
  for (size_t i = 0; i < tables.size(); ++i) tables[i].first->chunks_.swap(found[i]);
}

float* DeviceRows::row(uint32_t number) const {
  return number == kNoRow ? nullptr : address(chunks_, chunk_rows_, format_.width, number);
}

template <class F>
void DeviceRows::in_pieces(const Numbers& numbers, int64_t count, F f) const {
  const Device::Lock lock(*device_);
  const int64_t total = numbers.size();
  const int64_t most = std::min(Device::kPieceRows, Device::kPieceFloats / count);
  for (int64_t first = 0; first < total; first += most) {
    const int64_t n = std::min(most, total - first);
    for (int64_t i = 0; i < n; ++i) device_->rows.host[i] = row(numbers[first + i]);
    f(first, RowList{device_->upload(device_->rows, n), n});
  }
}

// The table grows by a quarter, up to a block at a time, or by one chunk if the device has no more.
int64_t DeviceRows::grow() {
  const Device::Lock lock(*device_);
  const int64_t full = promised_ / chunk_rows_;
  if (full == static_cast<int64_t>(chunks_.size())) {
    const int64_t more = std::clamp<int64_t>(full / 4, 1, most_in_a_block(format_));
    try {
      extend(chunks_, full + more, format_, *device_);
    } catch (const std::bad_alloc&) {
      extend(chunks_, full + 1, format_, *device_);
    }
  }
  return promised_ = (full + 1) * chunk_rows_;
}

void DeviceRows::widen(RowFormat wider, int64_t rows) {
  const Device::Lock lock(*device_);
  const int64_t each = chunk_rows(wider);
  std::vector<Memory> fresh;
  extend(fresh, chunks_for(promised_, wider), wider, *device_);
  for (int64_t first = 0, n; first < rows; first += n) {
    n = std::min({rows - first, chunk_rows_ - first % chunk_rows_, each - first % each});
    float* target = address(fresh, each, wider.width, first);
    widen_rows(row(first), n, format_.width, target, wider.width, device_->stream());
  }
  device_->wait();
  chunks_.swap(fresh);
  format_ = wider, chunk_rows_ = each;
}

// It allocates nothing, on the host either, so a row that was created is sure to be started.
void DeviceRows::start(const Placed& placed, const uint64_t* ids) {
  if (placed.created.empty()) return;
  Device& device = *device_;
  const Device::Lock lock(device);
  const int64_t total = placed.created.size();
  for (int64_t first = 0; first < total; first += Device::kPieceRows) {
    const int64_t n = std::min(Device::kPieceRows, total - first);
    for (int64_t i = 0; i < n; ++i) {
      const int64_t at = placed.created[first + i];
      device.rows.host[i] = row(placed.numbers[at]), device.ids.host[i] = ids[at];
    }
    start_rows({device.upload(device.rows, n), n}, device.upload(device.ids, n), initializer_,
               format_.dim, format_.width, device.stream());
    device.wait();
  }
}

void DeviceRows::pull(const Numbers& numbers, int64_t offset, int64_t count, const uint64_t* ids,
                      float* out) const {
  Device& device = *device_;
  const int64_t held = format_.held(offset, count);
  in_pieces(numbers, count, [&](int64_t first, RowList list) {
    if (ids) std::copy_n(ids + first, list.n, device.ids.host);
    read_rows(list, offset, held, count, ids ? device.upload(device.ids, list.n) : nullptr,
              initializer_, device.floats.device, device.stream());
    device.fetch(device.floats.device, list.n * count, out + first * count);
  });
}

void DeviceRows::read_weights(const Numbers& numbers, const uint64_t* ids, float* out) const {
  pull(numbers, 0, format_.dim, ids, out);
}

void DeviceRows::read(const Numbers& numbers, int64_t offset, int64_t count, float* out) const {
  pull(numbers, offset, count, nullptr, out);
}

void DeviceRows::write(const Numbers& numbers, int64_t offset, int64_t count, const float* values) {
  Device& device = *device_;
  in_pieces(numbers, count, [&](int64_t first, RowList list) {
    const float* sent = device.send(values + first * count, list.n * count);
    write_rows(list, offset, count, sent, device.stream());
    device.wait();
  });
}

int64_t DeviceRows::update(const Settings& settings, int64_t step, const Numbers& numbers,
                           const uint64_t*, const uint8_t* is_first, const float* gradients) {
  Device& device = *device_;
  int64_t overflowed = -1;
  in_pieces(numbers, format_.dim, [&](int64_t first, RowList list) {
    const int64_t floats = list.n * format_.dim;
    std::copy_n(is_first + first, list.n, device.is_first.host);
    update_rows(settings, step, list, format_.dim, device.upload(device.is_first, list.n),
                device.send_gradients(gradients + first * format_.dim, floats), device.stream());
    const float* marked = device.finish_update(floats);
    for (int64_t at = 0; marked && at < floats; ++at) {
      const int64_t i = first + at / format_.dim;
      if (std::isnan(marked[at]) && numbers[i] != kNoRow) overflowed = i;
    }
  });
  return overflowed;
}

}  // namespace fleetps::cuda
