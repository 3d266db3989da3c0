// One table's rows in the spill file. Rows are appended to a block in RAM, which is written when it
// is full. A row that changes leaves a dead copy behind, until its block is collected.
//
// A copy is the row's id, step and count, the row as it lies in RAM, and a checksum that also covers
// its place. Wider rows and a reset of the state rewrite nothing: they apply as a copy is read.
// Not thread-safe.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "cpu/directory.h"
#include "disk/batch_reader.h"
#include "disk/buffer.h"
#include "disk/spill_file.h"
#include "row_format.h"

namespace fleetps {

class RowLog {
 public:
  using Visit = std::function<void(const RowHeader&, const float* row)>;

  static constexpr int64_t kCopyOverheadBytes = sizeof(RowHeader) + sizeof(uint32_t);

  // A copy that has been asked for.
  struct Request {
    uint32_t slot;
    uint64_t stamp;    // That of its block then.
    int64_t at, read;  // In the batch. The second is -1 if the block was in RAM.
  };

  // The rows that a collection has moved, with their new slots.
  struct Moved {
    std::vector<uint64_t> ids;
    std::vector<uint32_t> slots;
  };

  RowLog(SpillFile& file, int64_t min_block_bytes, RowFormat format);

  int64_t copy_bytes() const { return kCopyOverheadBytes + format_.bytes(); }
  int64_t live_bytes() const { return live_ * copy_bytes(); }
  int64_t block_bytes() const { return block_bytes_; }
  int64_t disk_bytes() const { return written_ * block_bytes_; }
  int64_t ram_bytes() const;

  // How many more live rows its slots of 32 bits can number, beside the dead copies to expect.
  int64_t rows_left() const;

  void widen(RowFormat wider) { format_ = wider; }

  // Every copy loses its state, and its step goes back by that many.
  void reset_state(uint32_t steps);

  // Returns the copy's slot. After std::bad_alloc nothing has changed. A block that the file does
  // not take stays in RAM, and the log is stuck until `flush` succeeds.
  uint32_t append(const RowHeader& header, const float* row) { return append(header, row, kFresh); }
  bool is_stuck() const { return !unwritten_.empty(); }
  bool flush();

  void kill(uint32_t slot);

  // Gives all of its blocks back to the file. It must not be used afterwards.
  void free_all();

  Request request(uint32_t slot, BatchReader::Batch& batch) const;

  // Whether the copy has stayed the row's value since it was asked for.
  bool is_current(const Request& request) const {
    return is_live_[request.slot] && block_of(request.slot).stamp == request.stamp;
  }

  // Fills `row` in from a current copy of `id`, once the batch is done. Throws DiskError.
  RowHeader decode(const Request& request, const BatchReader::Batch& batch, uint64_t id,
                   float* row) const;

  // Whether the dead copies are so many that a block should be collected.
  bool is_wasteful() const;

  // Frees a block with few live rows, and returns false if there is none. If it `must`, one dead
  // copy is enough. Rows that a snapshot still wants go to `keep` first. Throws DiskError.
  bool collect(bool must, const Visit& keep, Moved& moved);

  // The live copies of this moment stay wanted until `take_wanted` or `collect` has passed them on.
  void begin_snapshot();
  void end_snapshot();

  // Passes on the wanted rows of one block. Returns false if none is left. Throws DiskError.
  bool take_wanted(const Visit& keep);

 private:
  // Rows that have outlived a block go to blocks of their own, which tend to stay full.
  enum Stream { kFresh, kCollected };

  struct Block {
    int64_t offset = SpillFile::kNowhere;
    Buffer buffer;       // It holds the block until that is written.
    uint64_t stamp = 0;  // No other block of the log has had it. A free block has 0.
    uint32_t copy_bytes = 0, count = 0, live = 0, steps_back = 0;
    bool has_state = true, is_wanted = false;
  };

  static constexpr int64_t kNone = -1;

  const Block& block_of(uint32_t slot) const { return blocks_[slot / slots_a_block_]; }
  int64_t rows_a_block() const { return block_bytes_ / copy_bytes(); }

  uint32_t append(const RowHeader& header, const float* row, Stream stream);
  int64_t open_block();
  void close_block(Stream stream);
  Buffer take_buffer();
  void return_buffer(Buffer& buffer);
  int64_t choose_victim(int64_t most_live);
  RowHeader decode(uint32_t slot, const char* copy, float* row) const;
  void pass_wanted(int64_t number, const char* data, const Visit& keep);
  [[noreturn]] void throw_damaged(uint32_t slot) const;

  SpillFile& file_;
  RowFormat format_;
  int64_t block_bytes_;
  uint32_t slots_a_block_ = 0;  // The first block sets it. Later rows can only be wider.
  std::vector<Block> blocks_;
  std::vector<bool> is_live_, is_wanted_;  // By slot.
  std::vector<int64_t> free_, unwritten_;
  int64_t open_[2] = {kNone, kNone};
  Buffer spare_;
  int64_t live_ = 0, written_ = 0, next_victim_ = 0, next_wanted_ = 0;
  uint64_t last_stamp_;
};

}  // namespace fleetps
