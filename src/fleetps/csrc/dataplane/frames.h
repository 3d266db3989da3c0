// A message's frames and arrays, in the layout of `fleetps.transport.codec` and `shared_memory`.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "dataplane/msgpack.h"

namespace fleetps {

struct Frame {
  char* data;
  size_t size;
  std::shared_ptr<void> owner;

  static Frame of_size(size_t size);
  static Frame copy_of(std::string_view bytes);
  std::string_view view() const { return {data, size}; }
};

struct Message {
  std::string peer;
  std::vector<Frame> frames;
};

// Memory that a worker shares with the server.
struct Block {
  char* data = nullptr;
  size_t size = 0;
};
using Blocks = std::map<std::string, Block, std::less<>>;  // By address.

template <class T>
struct Items {
  const T* data = nullptr;
  int64_t size = 0;
};

// A larger array takes several frames. Python serves it, and is then a small share of the time.
constexpr int64_t kMaxArrayBytes = 4 << 20;

// Reads a message's header, and finds the arrays that it refers to. Any call may throw Declined.
class MessageReader : public MsgpackReader {
 public:
  MessageReader(const Message& message, const Blocks& blocks);

  // The arrays are aligned, and last as long as this reader and its message.
  Items<uint64_t> ids();
  Items<float> floats();

 private:
  friend class ReplyWriter;

  // Returns the array's type and its bytes.
  std::pair<int, std::string_view> array();

  const Message& message_;
  std::string_view address_;  // Empty unless the message has a block.
  Block block_;
  uint64_t used_ = 0;  // The request takes this many of the block's bytes.
  uint64_t next_frame_ = 1, unread_bytes_ = 0;
  std::vector<Frame> copies_;
};

// Writes a reply's header. Its arrays go after the request's in the block, as far as they fit.
class ReplyWriter : public MsgpackWriter {
 public:
  ReplyWriter(const MessageReader& request, bool is_rounded);

  // Returns room for an array that `floats` will add once it is filled.
  Frame room_for(int64_t floats);
  void floats(Frame filled);

  Message finish();

 private:
  Frame reserve(size_t bytes);

  const MessageReader& request_;
  const bool is_rounded_;
  uint64_t used_;
  Message reply_;
};

}  // namespace fleetps
