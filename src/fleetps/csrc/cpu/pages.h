// Zeroed memory for tables. A large block costs nothing until it is touched. Copies share it.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace fleetps {

class Pages {
 public:
  Pages() = default;

  // Asks for huge pages, which the system may decline: they spare random reads a TLB miss.
  // `may_stay_empty` spares the start, so that a block that holds little takes little.
  // Throws std::bad_alloc.
  Pages(size_t bytes, bool may_stay_empty) {
    if (bytes < kHugeBytes / 8) {
      data_ = std::calloc(bytes, 1);
      if (!data_) throw std::bad_alloc();
      block_ = {data_, std::free};
      return;
    }
    size_t mapped = bytes + kHugeBytes;
    data_ = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data_ == MAP_FAILED) throw std::bad_alloc();
    block_ = {data_, [mapped](void* start) { munmap(start, mapped); }};
    std::align(kHugeBytes, bytes, data_, mapped);
    const size_t spared = may_stay_empty ? std::min(bytes, kHugeBytes) : 0;
    if (spared > 0) madvise(data_, spared, MADV_NOHUGEPAGE);
    if (bytes > spared) madvise(as<char>() + spared, bytes - spared, MADV_HUGEPAGE);
  }

  template <class T>
  T* as() const {
    return static_cast<T*>(data_);
  }

  // Gives the whole pages of a stretch that is done with back to the system.
  static void release(void* start, size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE);
    if (std::align(page, page, start, bytes)) madvise(start, bytes / page * page, MADV_DONTNEED);
  }

  // The same, and the whole stretch reads as zeros afterwards.
  static void clear(void* start, size_t bytes) {
    const size_t page = sysconf(_SC_PAGESIZE);
    char* const first = static_cast<char*>(start);
    char* const last = first + bytes;
    const bool has_pages = std::align(page, page, start, bytes);
    if (!has_pages || madvise(start, bytes / page * page, MADV_DONTNEED) < 0) {
      return std::fill(first, last, 0);
    }
    std::fill(first, static_cast<char*>(start), 0);
    std::fill(last - bytes % page, last, 0);
  }

  // The system fills a huge page in as long as any part of it is in use, which would undo `clear`.
  static void allow_huge_pages(void* start, size_t bytes, bool is_allowed) {
    const uintptr_t first = reinterpret_cast<uintptr_t>(start), page = sysconf(_SC_PAGESIZE);
    if (bytes < kHugeBytes / 8) return;
    madvise(reinterpret_cast<void*>(first / page * page), bytes + first % page,
            is_allowed ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  }

 private:
  static constexpr size_t kHugeBytes = 2 << 20;
  std::shared_ptr<void> block_;
  void* data_ = nullptr;
};

}  // namespace fleetps
