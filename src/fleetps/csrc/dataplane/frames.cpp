#include "dataplane/frames.h"

#include "cpu/rows.h"

namespace fleetps {
namespace {

constexpr std::string_view kPrefix = "FPS\4", kBlockMagic = "FPM";
constexpr size_t kAddressBytes = 24, kTagBytes = 3 + kAddressBytes + 8, kBlockAlignment = 64;
constexpr size_t kMaxInlineBytes = 32 << 10, kMaxHeaderBytes = 1 << 20;
// An array's extension type is its dtype, plus a number if it has a frame or lies in a block.
constexpr int kFloat32 = 0, kInt64 = 1, kBfloat16 = 4, kFramed = 16, kShared = 32;

template <class T>
struct Two {
  T first, second;

  static Two from(std::string_view bytes) {
    Two two;
    decline_unless(bytes.size() == sizeof two);
    std::memcpy(&two, bytes.data(), sizeof two);
    return two;
  }

  std::string_view view() const { return {reinterpret_cast<const char*>(this), sizeof *this}; }
};

bool starts_with(std::string_view bytes, std::string_view start) {
  return bytes.substr(0, start.size()) == start;
}

std::string_view header_of(const Message& message) {
  decline_unless(!message.frames.empty() && message.frames[0].size <= kMaxHeaderBytes);
  std::string_view header = message.frames[0].view();
  if (starts_with(header, kBlockMagic) && header.size() >= kTagBytes) header.remove_prefix(kTagBytes);
  decline_unless(starts_with(header, kPrefix));
  return header.substr(kPrefix.size());
}

}  // namespace

Frame Frame::of_size(size_t size) {
  const std::shared_ptr<char[]> memory(new char[size]);
  return {memory.get(), size, memory};
}

Frame Frame::copy_of(std::string_view bytes) {
  Frame frame = of_size(bytes.size());
  bytes.copy(frame.data, bytes.size());
  return frame;
}

MessageReader::MessageReader(const Message& message, const Blocks& blocks)
    : MsgpackReader(header_of(message)), message_(message) {
  const std::string_view tag = message.frames[0].view();
  if (!starts_with(tag, kBlockMagic)) return;
  address_ = tag.substr(kBlockMagic.size(), kAddressBytes);
  const auto found = blocks.find(address_);
  decline_unless(found != blocks.end());
  block_ = found->second, unread_bytes_ = block_.size;
  std::memcpy(&used_, address_.data() + kAddressBytes, sizeof used_);
  decline_unless(used_ <= block_.size && used_ % kBlockAlignment == 0);
}

std::pair<int, std::string_view> MessageReader::array() {
  auto [code, bytes] = extension();
  // Each frame and byte may be used once, so a small header cannot stand for a huge message.
  if (code >= kShared) {
    const auto [start, size] = Two<uint64_t>::from(bytes);
    decline_unless(block_.data && start <= used_ && size <= used_ - start && start % 8 == 0);
    decline_unless(size <= unread_bytes_);
    code -= kShared, unread_bytes_ -= size, bytes = {block_.data + start, size};
  } else if (code >= kFramed) {
    const auto [first, last] = Two<uint32_t>::from(bytes);
    decline_unless(first == next_frame_ && last == next_frame_ + 1);
    decline_unless(first < message_.frames.size());
    code -= kFramed, bytes = message_.frames[next_frame_++].view();
  }
  decline_unless(bytes.size() <= kMaxArrayBytes);
  if (reinterpret_cast<uintptr_t>(bytes.data()) % 8) {
    bytes = copies_.emplace_back(Frame::copy_of(bytes)).view();
  }
  return {code, bytes};
}

Items<uint64_t> MessageReader::ids() {
  const auto [code, bytes] = array();
  decline_unless(code == kInt64 && bytes.size() % 8 == 0);
  return {reinterpret_cast<const uint64_t*>(bytes.data()), static_cast<int64_t>(bytes.size() / 8)};
}

Items<float> MessageReader::floats() {
  const auto [code, bytes] = array();
  const int64_t item_bytes = code == kBfloat16 ? 2 : 4, size = bytes.size() / item_bytes;
  decline_unless((code == kFloat32 || code == kBfloat16) && bytes.size() % item_bytes == 0);
  if (code == kFloat32) return {reinterpret_cast<const float*>(bytes.data()), size};
  auto* values = reinterpret_cast<float*>(copies_.emplace_back(Frame::of_size(4 * size)).data);
  widen(reinterpret_cast<const uint16_t*>(bytes.data()), size, values);
  return {values, size};
}

ReplyWriter::ReplyWriter(const MessageReader& request, bool is_rounded)
    : request_(request), is_rounded_(is_rounded), used_(request.used_) {
  reply_ = {request.message_.peer, std::vector<Frame>(1)};
  if (request.block_.data) raw(kBlockMagic).raw(request.address_).raw(std::string(8, 0));
  raw(kPrefix);
}

// A frame that lies in the block has no owner.
Frame ReplyWriter::reserve(size_t bytes) {
  const size_t padded = (bytes + kBlockAlignment - 1) / kBlockAlignment * kBlockAlignment;
  const Block& block = request_.block_;
  if (!block.data || padded > block.size - used_) return Frame::of_size(bytes);
  return {block.data + std::exchange(used_, used_ + padded), bytes, nullptr};
}

Frame ReplyWriter::room_for(int64_t floats) {
  return is_rounded_ ? Frame::of_size(4 * floats) : reserve(4 * floats);
}

void ReplyWriter::floats(Frame array) {
  const int code = is_rounded_ ? kBfloat16 : kFloat32;
  if (is_rounded_) {
    const Frame wide = std::exchange(array, reserve(array.size / 2));
    narrow(reinterpret_cast<const float*>(wide.data), wide.size / 4,
           reinterpret_cast<uint16_t*>(array.data));
  }
  if (!array.owner) {
    const uint64_t start = array.data - request_.block_.data;
    extension(code + kShared, Two<uint64_t>{start, array.size}.view());
  } else if (array.size == 0 || (array.size <= kMaxInlineBytes && out.size() <= kMaxHeaderBytes)) {
    extension(code, array.view());
  } else {
    const uint32_t first = reply_.frames.size();
    extension(code + kFramed, Two<uint32_t>{first, first + 1}.view());
    reply_.frames.push_back(std::move(array));
  }
}

Message ReplyWriter::finish() {
  if (request_.block_.data) std::memcpy(&out[kTagBytes - sizeof used_], &used_, sizeof used_);
  const auto header = std::make_shared<std::string>(std::move(out));
  reply_.frames[0] = {header->data(), header->size(), header};
  return std::move(reply_);
}

}  // namespace fleetps
