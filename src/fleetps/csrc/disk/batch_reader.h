// A thread that reads many small stretches of a file at once, while its caller does other work.
//
// It uses the kernel's AIO, which containers allow where they forbid io_uring. Without that, or
// without direct reads, it tells the kernel what it will need and then reads one stretch at a time.
#pragma once

#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#include "disk/spill_file.h"

namespace fleetps {

class BatchReader {
 public:
  struct Read {
    int64_t offset, bytes;
    int64_t at;     // Where they go in the batch's `data`.
    int error = 0;  // An errno, once the batch is done.
  };

  struct Batch {
    std::vector<Read> reads;
    std::vector<char> data;
  };

  // Throws std::system_error if the system refuses a thread.
  BatchReader(const SpillFile& file, bool tries_aio);
  BatchReader(const BatchReader&) = delete;

  // It does not wait for the thread, which may be stuck on the disk.
  ~BatchReader();

  // Batches are read in order. Leave this one alone until the future is ready.
  std::future<void> start(std::shared_ptr<Batch> batch);

  bool uses_aio() const;

 private:
  class Worker;
  std::shared_ptr<Worker> worker_;
};

}  // namespace fleetps
