// Zeroed memory for tables. A large block costs nothing until it is touched.
#pragma once

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace fleetps {

class Pages {
 public:
  Pages() = default;

  // `huge` asks for huge pages, which the system may decline. Throws std::bad_alloc.
  Pages(size_t bytes, bool huge) {
    if (bytes < kSmallBytes) {
      data_ = std::calloc(bytes, 1);
      if (!data_) throw std::bad_alloc();
      block_ = {data_, std::free};
      return;
    }
    const size_t mapped = bytes + (huge ? kHugeBytes : 0);
    void* start = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) throw std::bad_alloc();
    block_ = {start, [mapped](void* p) { munmap(p, mapped); }};
    data_ = start;
    if (huge) {
      size_t space = mapped;
      std::align(kHugeBytes, bytes, data_, space);
      madvise(data_, bytes, MADV_HUGEPAGE);
    }
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

  static constexpr size_t kHugeBytes = 2 << 20;

 private:
  static constexpr size_t kSmallBytes = 64 << 10;
  std::shared_ptr<void> block_;
  void* data_ = nullptr;
};

}  // namespace fleetps
