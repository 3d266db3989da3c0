#include "disk/row_log.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <string>

#include "disk/disk_index.h"
#include "hash.h"
#include "rules.h"

namespace fleetps {
namespace {

constexpr int64_t kMinRowsABlock = 16;
constexpr double kMaxSlotsALiveRow = 1.36;
constexpr int64_t kSpareBlocks = 2;
constexpr int64_t kVictimsCompared = 64;

// Each step is a bijection, so a change of any one word changes the 64-bit sum.
uint32_t checksum(const char* copy, int64_t bytes, uint64_t stamp, uint32_t slot) {
  const auto step = [](uint64_t sum, uint64_t word) {
    sum = (sum ^ word) * 0x9e3779b97f4a7c15ULL;
    return sum ^ sum >> 29;
  };
  uint64_t first = stamp, second = slot, words[2];
  int64_t at = 0;
  for (; at + 16 <= bytes; at += 16) {
    std::memcpy(words, copy + at, 16);
    first = step(first, words[0]), second = step(second, words[1]);
  }
  for (uint32_t word; at < bytes; at += 4) {
    std::memcpy(&word, copy + at, 4);
    first = step(first, word);
  }
  return mix(mix(first) + second);
}

}  // namespace

RowLog::RowLog(SpillFile& file, int64_t min_block_bytes, RowFormat format)
    : file_(file), format_(format), block_bytes_(min_block_bytes) {
  static std::atomic<uint64_t> logs = 0;  // Another table's old block must not pass as this one's.
  last_stamp_ = ++logs << 40;
  const int64_t widest = kCopyOverheadBytes + format.with_state(kMaxSlots * format.dim).bytes();
  while (block_bytes_ < kMinRowsABlock * widest) block_bytes_ *= 2;
}

int64_t RowLog::ram_bytes() const {
  const int64_t buffers = (open_[0] != kNone) + (open_[1] != kNone) + unwritten_.size();
  return buffers * block_bytes_ + spare_.size() + blocks_.size() * sizeof(Block) +
         is_live_.size() / 8;
}

int64_t RowLog::rows_left() const {
  const int64_t blocks = DiskEntry::kChanged / (slots_a_block_ ? slots_a_block_ : rows_a_block());
  return blocks * rows_a_block() / 3 * 2 - live_;
}

void RowLog::reset_state(uint32_t steps) {
  close_block(kFresh), close_block(kCollected);
  for (Block& block : blocks_) block.steps_back += steps, block.has_state = false;
}

Buffer RowLog::take_buffer() {
  return spare_.data() ? std::exchange(spare_, Buffer()) : Buffer::aligned(block_bytes_);
}

void RowLog::return_buffer(Buffer& buffer) {
  spare_ = std::exchange(buffer, Buffer());
}

int64_t RowLog::open_block() {
  if (slots_a_block_ == 0) slots_a_block_ = rows_a_block();
  unwritten_.reserve(unwritten_.size() + 3);  // Closing a block must not throw.
  if (free_.empty()) {
    const int64_t slots = (blocks_.size() + 1) * slots_a_block_;
    if (slots > DiskEntry::kChanged) throw std::bad_alloc();
    is_live_.resize(slots);
    blocks_.emplace_back();
    free_.push_back(blocks_.size() - 1);
  }
  const int64_t number = free_.back();
  blocks_[number].buffer = take_buffer();
  blocks_[number].stamp = ++last_stamp_, blocks_[number].copy_bytes = copy_bytes();
  blocks_[number].steps_back = 0, blocks_[number].has_state = true;
  free_.pop_back();
  return number;
}

void RowLog::close_block(Stream stream) {
  if (open_[stream] == kNone) return;
  Block& block = blocks_[open_[stream]];
  const int64_t used = int64_t{block.count} * block.copy_bytes;
  std::memset(block.buffer.data() + used, 0, block_bytes_ - used);
  unwritten_.push_back(std::exchange(open_[stream], kNone));
  flush();
}

bool RowLog::flush() {
  for (; !unwritten_.empty(); unwritten_.pop_back(), ++written_) {
    Block& block = blocks_[unwritten_.back()];
    block.offset = file_.write(block.buffer.data(), block_bytes_);
    if (block.offset == SpillFile::kNowhere) return false;
    return_buffer(block.buffer);
  }
  return true;
}

uint32_t RowLog::append(const RowHeader& header, const float* row, Stream stream) {
  if (open_[stream] != kNone && blocks_[open_[stream]].copy_bytes != copy_bytes()) {
    close_block(stream);
  }
  if (open_[stream] == kNone) open_[stream] = open_block();
  Block& block = blocks_[open_[stream]];
  const uint32_t slot = open_[stream] * slots_a_block_ + block.count;
  char* copy = block.buffer.data() + int64_t{block.count} * block.copy_bytes;
  const int64_t covered = block.copy_bytes - sizeof(uint32_t);
  std::memcpy(copy, &header, sizeof header);
  std::memcpy(copy + sizeof header, row, format_.bytes());
  const uint32_t sum = checksum(copy, covered, block.stamp, slot);
  std::memcpy(copy + covered, &sum, sizeof sum);
  is_live_[slot] = true, ++block.count, ++block.live, ++live_;
  if ((block.count + 1) * int64_t{block.copy_bytes} > block_bytes_) close_block(stream);
  return slot;
}

void RowLog::kill(uint32_t slot) {
  is_live_[slot] = false, --blocks_[slot / slots_a_block_].live, --live_;
}

void RowLog::free_all() {
  for (const Block& block : blocks_) {
    if (block.offset != SpillFile::kNowhere) file_.free(block.offset, block_bytes_);
  }
}

RowLog::Request RowLog::request(uint32_t slot, BatchReader::Batch& batch) const {
  const Block& block = block_of(slot);
  const int64_t at = batch.data.size(), within = int64_t{slot % slots_a_block_} * block.copy_bytes;
  batch.data.resize(at + block.copy_bytes);
  if (block.buffer.data()) {
    std::memcpy(&batch.data[at], block.buffer.data() + within, block.copy_bytes);
    return {slot, block.stamp, at, -1};
  }
  batch.reads.push_back({block.offset + within, block.copy_bytes, at});
  return {slot, block.stamp, at, static_cast<int64_t>(batch.reads.size()) - 1};
}

RowHeader RowLog::decode(const Request& request, const BatchReader::Batch& batch, uint64_t id,
                         float* row) const {
  if (const int error = request.read < 0 ? 0 : batch.reads[request.read].error) {
    throw DiskError::unreadable(file_.name(), batch.reads[request.read].offset, error);
  }
  const RowHeader header = decode(request.slot, &batch.data[request.at], row);
  if (header.id != id) throw_damaged(request.slot);
  return header;
}

RowHeader RowLog::decode(uint32_t slot, const char* copy, float* row) const {
  const Block& block = block_of(slot);
  const int64_t covered = block.copy_bytes - sizeof(uint32_t);
  uint32_t sum;
  std::memcpy(&sum, copy + covered, sizeof sum);
  if (sum != checksum(copy, covered, block.stamp, slot)) throw_damaged(slot);
  RowHeader header;
  std::memcpy(&header, copy, sizeof header);
  header.last_step -= block.steps_back, header.has_state &= block.has_state;
  const int64_t words = block.has_state ? (covered - sizeof header) / 4 : format_.weight_words();
  std::memcpy(row, copy + sizeof header, words * 4);
  std::fill(row + words, row + format_.words(), 0.0f);
  return header;
}

void RowLog::throw_damaged(uint32_t slot) const {
  const int64_t offset = block_of(slot).offset;
  const std::string place = offset < 0 ? "" : " at byte " + std::to_string(offset);
  throw DiskError(file_.name(), "has a damaged block" + place + ": a checksum does not match");
}

bool RowLog::is_wasteful() const {
  return (written_ - kSpareBlocks) * rows_a_block() > kMaxSlotsALiveRow * live_;
}

// The emptiest of the next few blocks is nearly as good as the emptiest of all.
int64_t RowLog::choose_victim(int64_t most_live) {
  int64_t best = kNone;
  for (size_t seen = 0; seen < blocks_.size(); ++seen) {
    if (best != kNone && (seen >= kVictimsCompared || blocks_[best].live == 0)) break;
    next_victim_ = (next_victim_ + 1) % blocks_.size();
    const Block& block = blocks_[next_victim_];
    if (block.offset == SpillFile::kNowhere || block.live > most_live) continue;
    best = next_victim_, most_live = block.live;
  }
  return best;
}

bool RowLog::collect(bool must, const Visit& keep, Moved& moved) {
  const int64_t number = choose_victim(must ? rows_a_block() - 1 : rows_a_block() * 3 / 4);
  if (number == kNone) return false;
  std::vector<float> row(format_.words());
  moved.ids.reserve(blocks_[number].live), moved.slots.reserve(blocks_[number].live);
  free_.reserve(free_.size() + 1), unwritten_.reserve(unwritten_.size() + 3);
  Buffer data = take_buffer();
  if (blocks_[number].live > 0 || blocks_[number].is_wanted) {
    file_.read(blocks_[number].offset, block_bytes_, data.data());
    pass_wanted(number, data.data(), keep);
  }
  // Its room is freed first, since on a full disk the rows that it still has need that room.
  file_.free(blocks_[number].offset, block_bytes_), --written_;
  const uint32_t first = number * slots_a_block_, bytes = blocks_[number].copy_bytes;
  try {
    for (uint32_t slot = first; blocks_[number].live > 0; ++slot) {
      if (!is_live_[slot]) continue;
      const RowHeader header = decode(slot, data.data() + int64_t{slot - first} * bytes, row.data());
      moved.slots.push_back(append(header, row.data(), kCollected));
      moved.ids.push_back(header.id);
      kill(slot);
    }
  } catch (const DiskError&) {
    blocks_[number].offset = SpillFile::kNowhere;
    throw;
  } catch (const std::bad_alloc&) {  // The block goes on with the rows that it has left.
    blocks_[number].offset = SpillFile::kNowhere, blocks_[number].buffer = std::move(data);
    unwritten_.push_back(number);
    return false;
  }
  blocks_[number] = Block();
  free_.push_back(number);
  return_buffer(data);
  return true;
}

void RowLog::begin_snapshot() {
  is_wanted_ = is_live_, next_wanted_ = 0;
  for (Block& block : blocks_) block.is_wanted = block.live > 0;
}

void RowLog::end_snapshot() {
  is_wanted_ = std::vector<bool>();
  for (Block& block : blocks_) block.is_wanted = false;
}

bool RowLog::take_wanted(const Visit& keep) {
  const int64_t count = blocks_.size();
  while (next_wanted_ < count && !blocks_[next_wanted_].is_wanted) ++next_wanted_;
  if (next_wanted_ == count) return false;
  const Block& block = blocks_[next_wanted_];
  Buffer data = take_buffer();
  if (!block.buffer.data()) file_.read(block.offset, block_bytes_, data.data());
  pass_wanted(next_wanted_, (block.buffer.data() ? block.buffer : data).data(), keep);
  return_buffer(data);
  return true;
}

void RowLog::pass_wanted(int64_t number, const char* data, const Visit& keep) {
  Block& block = blocks_[number];
  if (!block.is_wanted) return;
  std::vector<float> row(format_.words());
  for (uint32_t i = 0, slot = number * slots_a_block_; i < block.count; ++i, ++slot) {
    if (!is_wanted_[slot]) continue;
    keep(decode(slot, data + int64_t{i} * block.copy_bytes, row.data()), row.data());
    is_wanted_[slot] = false;
  }
  block.is_wanted = false;
}

}  // namespace fleetps
