// Bytes that take exactly their size of memory, and can be resized in place.
//
// A large buffer is a mapping of its own. In the heap, hundreds of buffers that all keep growing
// would leave gaps that none of them fits.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <new>
#include <utility>

namespace fleetps {

class Buffer {
 public:
  static constexpr int64_t kPageBytes = 4096;

  static int64_t in_whole_pages(int64_t bytes) {
    return (bytes + kPageBytes - 1) / kPageBytes * kPageBytes;
  }

  // It starts at a page, as direct reads and writes need. `bytes` is whole pages.
  static Buffer aligned(int64_t bytes) {
    Buffer made;
    made.data_ = static_cast<char*>(is_mapped(bytes) ? map(bytes) : aligned_alloc(kPageBytes, bytes));
    if (!made.data_) throw std::bad_alloc();
    made.size_ = bytes;
    return made;
  }

  Buffer() = default;
  explicit Buffer(int64_t bytes) { resize(bytes); }
  Buffer(Buffer&& other) noexcept { *this = std::move(other); }
  Buffer& operator=(Buffer&& other) noexcept {
    std::swap(data_, other.data_), std::swap(size_, other.size_);
    return *this;
  }
  ~Buffer() { is_mapped(size_) ? void(munmap(data_, size_)) : std::free(data_); }

  char* data() const { return data_; }
  int64_t size() const { return size_; }

  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data_);
  }

  // New bytes hold junk. After std::bad_alloc it is unchanged.
  void resize(int64_t bytes) {
    if (is_mapped(bytes) && is_mapped(size_)) {
      void* moved = mremap(data_, size_, bytes, MREMAP_MAYMOVE);
      if (moved == MAP_FAILED) throw std::bad_alloc();
      data_ = static_cast<char*>(moved), size_ = bytes;
      return;
    }
    Buffer fresh;
    fresh.data_ = static_cast<char*>(is_mapped(bytes) ? map(bytes) : std::malloc(bytes + !bytes));
    if (!fresh.data_) throw std::bad_alloc();
    fresh.size_ = bytes;
    if (data_) std::memcpy(fresh.data_, data_, std::min(bytes, size_));
    *this = std::move(fresh);
  }

 private:
  static bool is_mapped(int64_t bytes) { return bytes >= 1 << 16; }

  static void* map(int64_t bytes) {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return start == MAP_FAILED ? nullptr : start;
  }

  char* data_ = nullptr;
  int64_t size_ = 0;
};

}  // namespace fleetps
