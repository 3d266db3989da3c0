// The part of msgpack that steps and lookups use, read in place and without allocating.
#pragma once

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <utility>

namespace fleetps {

// The data plane does not serve this message. The server's Python then answers or refuses it.
struct Declined {};

inline void decline_unless(bool condition) {
  if (!condition) throw Declined{};
}

// Each call takes the next value, and throws Declined if that is of another type or is cut off.
class MsgpackReader {
 public:
  explicit MsgpackReader(std::string_view bytes) : rest_(bytes) {}

  std::string_view rest() const { return rest_; }

  // Takes the next value only if it is nil.
  bool nil() { return next() == 0xc0 && (take(1), true); }

  bool flag() {
    const uint8_t type = take_type();
    decline_unless(type == 0xc2 || type == 0xc3);
    return type == 0xc3;
  }

  // An integer from 0 up to 2^63.
  int64_t count() {
    const uint8_t type = take_type();
    if (type < 0x80) return type;
    decline_unless(0xcc <= type && type <= 0xcf);
    const uint64_t value = big_endian(1 << (type - 0xcc));
    decline_unless(value <= INT64_MAX);
    return value;
  }

  int64_t integer() {
    const uint8_t type = next();
    if (type >= 0xe0) return static_cast<int8_t>(take_type());
    if (type < 0xd0 || type > 0xd3) return count();
    const int bytes = 1 << (take_type() - 0xd0), unused_bits = 64 - 8 * bytes;
    return static_cast<int64_t>(big_endian(bytes) << unused_bits) >> unused_bits;
  }

  double number() {
    if (next() != 0xcb) return integer();
    take(1);
    const uint64_t bits = big_endian(8);
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  std::string_view text() {
    const uint8_t type = take_type();
    if ((type & 0xe0) == 0xa0) return take(type & 0x1f);
    decline_unless(0xd9 <= type && type <= 0xdb);
    return take(big_endian(1 << (type - 0xd9)));
  }

  std::string_view bytes() {
    const uint8_t type = take_type();
    decline_unless(0xc4 <= type && type <= 0xc6);
    return take(big_endian(1 << (type - 0xc4)));
  }

  // Returns the extension's type and its bytes.
  std::pair<uint8_t, std::string_view> extension() {
    const uint8_t type = take_type();
    const bool is_fixed = 0xd4 <= type && type <= 0xd8;
    decline_unless(is_fixed || (0xc7 <= type && type <= 0xc9));
    const uint64_t size = is_fixed ? 1 << (type - 0xd4) : big_endian(1 << (type - 0xc7));
    const uint8_t code = take_type();
    return {code, take(size)};
  }

  // These two return how many items follow.
  uint64_t list() { return length(0x90, 0xdc); }
  uint64_t map() { return length(0x80, 0xde); }

  void list_of(uint64_t items) { decline_unless(list() == items); }

 private:
  uint8_t next() const {
    decline_unless(!rest_.empty());
    return rest_[0];
  }

  uint8_t take_type() { return take(1)[0]; }

  std::string_view take(uint64_t size) {
    decline_unless(size <= rest_.size());
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  uint64_t big_endian(int size) {
    uint64_t value = 0;
    for (const uint8_t byte : take(size)) value = value << 8 | byte;
    return value;
  }

  uint64_t length(uint8_t short_type, uint8_t long_type) {
    const uint8_t type = take_type();
    if ((type & 0xf0) == short_type) return type & 0x0f;
    decline_unless(type == long_type || type == long_type + 1);
    return big_endian(type == long_type ? 2 : 4);
  }

  std::string_view rest_;
};

// It appends to `out`. Every length takes its widest form, which any reader accepts.
struct MsgpackWriter {
  std::string out;

  MsgpackWriter& nil() { return typed(0xc0, 0, 0); }
  MsgpackWriter& flag(bool value) { return typed(0xc2 + value, 0, 0); }
  MsgpackWriter& count(uint64_t value) { return typed(0xcf, value, 8); }
  MsgpackWriter& list(uint32_t items) { return typed(0xdd, items, 4); }
  MsgpackWriter& map(uint32_t items) { return typed(0xdf, items, 4); }
  MsgpackWriter& text(std::string_view value) { return typed(0xdb, value.size(), 4).raw(value); }
  MsgpackWriter& bytes(std::string_view value) { return typed(0xc6, value.size(), 4).raw(value); }

  MsgpackWriter& number(double value) {
    uint64_t bits;
    std::memcpy(&bits, &value, sizeof bits);
    return typed(0xcb, bits, 8);
  }

  MsgpackWriter& extension(uint8_t code, std::string_view value) {
    return typed(0xc9, value.size(), 4).typed(code, 0, 0).raw(value);
  }

  MsgpackWriter& raw(std::string_view value) { return out += value, *this; }

 private:
  MsgpackWriter& typed(uint8_t type, uint64_t value, int size) {
    out += static_cast<char>(type);
    while (size--) out += static_cast<char>(value >> 8 * size);
    return *this;
  }
};

}  // namespace fleetps
