// Blocks of text or of columns in, shuffled batches out. A batcher belongs to one thread at a time.
// It holds one block, one batch and the shuffle buffer, however much text goes through it.
#pragma once

#include "cpu/slot_parser.h"

namespace fleetps {

constexpr size_t kMaxLineBytes = 1 << 24;
constexpr uint64_t kTickets = uint64_t{1} << 32;

class SlotBatcher {
 public:
  SlotBatcher(SlotFormat format, const std::vector<SlotSpec>& slots, size_t batch_size,
              size_t shuffle_buffer, uint64_t seed);

  // Begins a run of lines, to be counted from 1. A line's number gives it a ticket below kTickets,
  // spread evenly, and only lines with tickets in [low, high) are parsed. So readers can share a
  // stream that none of them can seek in.
  void start(uint64_t low, uint64_t high);
  // Copies in the next whole lines. The last needs no newline.
  void load(std::string_view text);
  // Copies in the next samples as columns. `ids` has all of one sparse slot before the next,
  // `counts` is [sparse slots, rows], and `dense` is [rows, dense values].
  void load_columns(size_t rows, const uint64_t* ids, const int64_t* counts, const float* dense);
  // Goes on until the batch is full, and returns true, or until what was loaded runs out.
  // Throws LineFault, whose token is valid until the next `load`.
  bool fill();
  // At the end of the data: fills the batch from the shuffle buffer. False if it stays empty.
  bool drain();
  // Writes the batch, slot by slot, and empties it. `ids` takes `id_count()` values, `sizes` each
  // sparse slot's share of those, `offsets` [sparse slots, rows], and `dense` [rows, width] a slot.
  void take(uint64_t* ids, int64_t* sizes, int64_t* offsets, float* dense);

  size_t rows() const { return rows_; }
  size_t id_count() const;
  const SlotParser& parser() const { return parser_; }
  // The line that was looked at last.
  uint64_t line_number() const { return line_number_; }
  std::string_view line() const { return line_; }

 private:
  Sample& vacancy();
  void admit(Sample& vacant);
  void read_row(Sample& sample);
  Sample& random_waiting();

  SlotParser parser_;
  size_t batch_size_, shuffle_buffer_, rows_ = 0;
  uint64_t random_state_, low_ = 0, high_ = kTickets, line_number_ = 0;
  std::string text_;
  std::string_view unread_, line_;
  std::vector<Sample> batch_, waiting_;
  struct Columns {
    size_t rows = 0, read = 0;
    std::vector<uint64_t> ids;
    std::vector<int64_t> counts, cursors;  // Each slot's cursor is at its next id.
    std::vector<float> dense;
  } columns_;
};

}  // namespace fleetps
